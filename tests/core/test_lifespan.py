"""What hooks see of a run, and the hooks around a worker's life."""

import asyncio
import os
from fractions import Fraction

import pytest

import unijob
from unijob.testing import JobQueue
from unijob_contract import journal
from unijob_contract.jobs import note

pytestmark = pytest.mark.usefixtures("own_hooks")


@pytest.mark.parametrize("job_is_async", [False, True])
def test_hooks_see_the_arguments_and_the_value(job_queue, job_is_async):
    loads, saw = [], []
    unijob.register_type(Fraction, "fraction", encode=str, decode=lambda text: loads.append(text) or Fraction(text))

    def double(part, times=2):
        return part * times

    async def adouble(part, times=2):
        return part * times

    @unijob.around_perform
    def outer(run):
        saw.append(run.arguments)
        saw.append((yield))

    @unijob.around_perform
    async def inner(run):
        value = yield
        saw.append((value, run.arguments["part"]))

    unijob.job(adouble if job_is_async else double, name="double").enqueue(Fraction(1, 3))
    job_queue.drain()
    assert saw == [{"part": Fraction(1, 3), "times": 2}, (Fraction(2, 3), Fraction(1, 3)), Fraction(2, 3)]
    assert loads == ["1/3"]


def test_on_failure_sees_the_arguments(job_queue):
    saw = []
    job = unijob.job(lambda divisor: 1 / divisor, name="divides")
    job.on_failure(lambda run, error: saw.append(run.arguments))
    job.enqueue(0)
    job_queue.drain(raise_errors=False)
    assert saw == [{"divisor": 0}]


def test_a_test_enters_the_worker_hooks_once_and_on_its_jobs_loop():
    steps = []

    @unijob.around_worker
    async def client():
        async with asyncio.TaskGroup():
            steps.append(asyncio.get_running_loop())
            yield
        steps.append("closed")

    @unijob.job(name="uses.client")
    async def uses():
        steps.append(asyncio.get_running_loop())

    with JobQueue() as job_queue:
        unijob.enqueue_all([uses.prepare(), uses.prepare()])
        job_queue.drain()
    assert steps == [steps[0]] * 3 + ["closed"]


def test_a_worker_hook_that_raises_fails_the_job_and_is_tried_again(job_queue):
    tries = []

    @unijob.around_worker
    def connect():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        yield

    unijob.enqueue_all([note.prepare("first"), note.prepare("second")])
    job_queue.drain(raise_errors=False)
    assert (journal.marks(), job_queue.parked[0].error.type) == (["second"], "ConnectionError")


HOOKED = """
import asyncio, unijob

def write(mark, **more):
    from unijob_contract import journal

    journal.write_outside(mark, **more)

@unijob.around_worker
async def client():
    write("opened", loop=id(asyncio.get_running_loop()))
    yield
    write("closed")

@unijob.around_perform
async def uses(run):
    write("used", loop=id(asyncio.get_running_loop()))
    yield
"""


@pytest.mark.parametrize(
    "name",
    ["huey+sqlite", "attached-celery+redis", "attached-rq+redis", "attached-dramatiq+redis", "attached-huey+redis"],
)
def test_each_process_that_runs_jobs_enters_and_leaves_the_hook(make_site, name):
    site = make_site(name)
    (site.folder / "hooked.py").write_text(HOOKED)
    path = os.pathsep.join([str(site.folder), os.environ["PYTHONPATH"]])
    note.enqueue("job")
    worker = site.start(*([] if "attached" in name else ["-t", "2"]), TEST_PRELOAD="hooked", PYTHONPATH=path)
    [run] = site.wait("job")
    worker.stop()

    entries = [entry for entry in journal.read() if entry.pid == run.pid]
    assert [entry.mark for entry in entries] == ["opened", "used", "job", "closed"]
    assert entries[0].loop == entries[1].loop
