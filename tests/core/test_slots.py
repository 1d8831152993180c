"""A job has its slot before it is checked, and a worker takes no message that it cannot start."""

import signal
import time
from datetime import UTC, datetime

import httpx
import pytest

import unijob
from support.servers import free_port
from unijob_contract import jobs, journal
from unijob_contract.waiting import wait_for

# The main process and the first job process load at once. Their replacements hang until the gate opens.
SLOW_TO_LOAD = """
import sys
import core.impatient
from unijob_contract import journal

if sys.argv[0].endswith("child.py") and "first" in journal.marks():
    journal.write_outside("loading")
    journal.pass_gate("loaded")
"""

# An adapter that knows nothing of slots: it takes a message, and only then calls `deliver`.
FETCHING_AHEAD = """
import unijob_huey.managed.on_sqlite
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_huey.managed.message import read

def work(engine, worker):
    with LeaseConsumer(engine, worker) as consumer:
        while not worker.stopping.is_set():
            if delivery := consumer.take(0.1):
                answer = worker.execute(read(delivery), delivery.queue)
                consumer.nack(delivery) if answer.unsettled else consumer.ack(delivery, fetch=False)

unijob_huey.managed.on_sqlite._work = work
"""


def start_and_lose_the_process(site, *arguments, source=SLOW_TO_LOAD):
    (site.folder / "slow.py").write_text(source)
    worker = site.start("--max-jobs", "1", *arguments, UNIJOB_APP=f"slow,{site.environment()['UNIJOB_APP']}")
    site.until(lambda: "Worker ready" in worker.log)
    journal.write_outside("first")
    jobs.note.enqueue("uses the process up")
    site.wait("uses the process up"), site.wait("loading")
    return worker


@pytest.mark.parametrize(("name", "threads"), [("huey+redis", "1"), ("dramatiq+amqp", "4")])
def test_a_worker_without_a_process_says_so_is_not_ready_and_leaves_the_jobs_to_others(make_site, name, threads):
    site, address = make_site(name), f"127.0.0.1:{free_port()}"
    worker = start_and_lose_the_process(site, "-t", threads, "--http", address)

    def readiness():
        return httpx.get(f"http://{address}/ready", trust_env=False)

    unijob.enqueue_all(map(jobs.note.prepare, "ab"))
    site.until(lambda: "No job process has finished loading" in worker.log)
    assert readiness().status_code == 503
    assert readiness().text == "No job process has finished loading the application.\n"
    site.start("-t", "2")
    site.wait("a"), site.wait("b")

    journal.open_gate("loaded")
    site.until(lambda: readiness().status_code == 200)
    site.workers[-1].stop()
    jobs.note.enqueue("c")
    site.wait("c")


def test_a_message_that_waits_for_a_process_is_checked_after_the_wait(make_site):
    site = make_site("huey+sqlite")
    worker = start_and_lose_the_process(site, "-v", source=SLOW_TO_LOAD + FETCHING_AHEAD)
    expiring = jobs.note.using(expires=1).enqueue("expires")
    site.until(lambda: site.counts().ready == 0 and datetime.now(UTC) > expiring.expires_at)
    journal.open_gate("loaded")
    site.until(lambda: f"[{expiring.id}] discarded" in worker.log)
    assert not site.entries("expires")


def test_a_job_that_has_begun_does_not_expire_whatever_cuts_it_off(make_site, hasty):
    site = make_site("huey+sqlite")
    worker = site.start_idle("-q", "default", "--grace", "0")
    other = site.start("-q", "mail")
    site.until(lambda: "Worker ready" in other.log)
    jobs.held.using(expires=1).enqueue("by the grace")
    last = jobs.held.using(expires=1, queue="mail").enqueue("by a kill")
    site.wait("by the grace"), site.wait("by a kill")
    jobs.note.enqueue("behind it")
    other.process.send_signal(signal.SIGKILL)
    worker.stop()
    time.sleep(max(last.expires_at.timestamp() - time.time(), 0))

    journal.open_gate()
    site.start()
    site.wait("by a kill", 2), site.wait("behind it")
    assert [mark for mark in site.marks() if mark in ("by the grace", "behind it")] == [
        "by the grace",
        "by the grace",
        "behind it",
    ]


def test_sqlite_finds_the_few_jobs_among_many_queues_in_their_turn(make_site):
    engine, queues = make_site("huey+sqlite").adapter, [f"tenant-{n}" for n in range(50)]
    for queue, wait in [("tenant-30", 0), ("tenant-9", 0), ("tenant-40", 0.05), ("spare", 0)]:
        jobs.note.using(queue=queue, wait=wait).enqueue(queue)

    def fetch(done):
        engine.requeue_due(queues, ())
        return engine.ack_and_fetch(done, queues)

    first = fetch(None)
    second = fetch(first)
    assert (first.queue, second.queue) == ("tenant-9", "tenant-30")
    assert wait_for(lambda: fetch(second)).queue == "tenant-40"
    assert fetch(None) is None
