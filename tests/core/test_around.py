import asyncio
import logging
import threading
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

import pytest

import unijob
from unijob_contract import jobs, journal

pytestmark = pytest.mark.usefixtures("own_hooks")


@pytest.mark.parametrize("is_async", [False, True])
def test_around_hooks_nest_in_the_order_of_registration(is_async):
    order = []

    def plain():
        order.append("job")

    async def coroutine():
        order.append("job")

    job = unijob.job(coroutine if is_async else plain, name=f"nests.{is_async}")

    def named(name):
        def hook(run):
            order.append(name)
            yield
            order.append(f"/{name}")

        return hook

    unijob.around_perform(named("all"))

    @job.around_perform
    async def its_own(run):
        order.append(run.name)
        yield
        await asyncio.sleep(0)
        order.append("/own")

    unijob.around_perform(named("last"))
    jobs.note.around_perform(named("another job's"))
    job.enqueue()
    assert order == ["all", job.name, "last", "job", "/last", "/own", "/all"]


def test_a_hook_sees_the_error_and_may_swallow_it_or_skip_the_job(seen):
    @jobs.fails.around_perform
    def swallow(run):
        with pytest.raises(ValueError, match="went wrong"):
            yield

    @jobs.note.around_perform
    def skip(run):
        raise unijob.Skip
        yield

    unijob.on_failure(lambda run, error: seen.append("on_failure"))
    jobs.fails.enqueue("swallowed")
    jobs.note.enqueue("skipped")
    assert seen == ["enqueued", "started", "succeeded", "enqueued", "started", "discarded"]
    assert [entry.mark for entry in journal.read()] == ["swallowed"]


def test_an_async_hooks_timeout_holds_the_job():
    @unijob.job
    async def slow():
        await asyncio.sleep(60)

    @slow.around_perform
    async def limit(run):
        async with asyncio.timeout(0.05):
            yield

    with pytest.raises(TimeoutError):
        slow.enqueue()


def test_enqueue_hooks_run_in_bulk_too_and_not_for_retries(job_queue, seen):
    @unijob.before_enqueue
    def no_twos(envelope):
        if job_queue.arguments(envelope)["mark"] == 2:
            raise unijob.Skip

    after = []
    unijob.after_enqueue(lambda envelope: after.append(envelope.id) or 1 / 0)

    assert jobs.note.enqueue(2) is None
    assert unijob.enqueue_all(jobs.ruled.prepare(n, ["OSError"]) for n in (1, 2, 3)) == 3
    assert after == [each.id for each in job_queue.enqueued()]
    job_queue.drain(advance=60)
    assert (len(after), seen.count("skipped"), seen.count("enqueued"), seen.count("retried")) == (2, 2, 2, 2)


@pytest.mark.parametrize(
    ("hook", "message"),
    [(lambda envelope: False, "raise unijob.Skip"), (lambda envelope: envelope.replace(priority=99), "priority")],
)
def test_what_an_enqueue_hook_cannot_mean_is_refused(job_queue, own_hooks, hook, message):
    unijob.before_enqueue(hook)
    with pytest.raises(unijob.InvalidOption, match=message):
        jobs.note.enqueue(1)
    job_queue.assert_none_enqueued()


def test_each_run_has_one_outcome_and_on_failure_comes_once(job_queue, seen, caplog):
    failures = []
    unijob.subscribe(lambda event: 1 / 0)
    unijob.on_failure(lambda run, error: failures.append((run.attempt, type(error))) or 1 / 0)
    jobs.ruled.enqueue("parks", ["Later", "OSError", "OSError", "OSError"])
    job_queue.drain(advance=60, raise_errors=False)
    jobs.ruled.enqueue("discards", ["ValueError"])
    job_queue.drain()

    outcomes = ["postponed", "retried", "retried", "parked", "enqueued", "discarded"]
    assert ([name for name in seen[1:] if name != "started"], seen.count("started")) == (outcomes, 5)
    assert failures == [(3, OSError), (1, ValueError)]
    assert "An on_failure hook failed" in caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: unijob.around_perform(lambda run: None),
        lambda: unijob.on_failure(lambda run: None),
        lambda: unijob.before_enqueue(jobs.on_the_loop.__wrapped__),
        lambda: unijob.carry("name"),
    ],
)
def test_a_hook_that_could_not_work_is_refused(mistake):
    with pytest.raises(unijob.ConfigurationError):
        mistake()


def test_a_required_value_refuses_an_enqueue_without_it():
    unijob.carry(ContextVar("user"), required=True)
    with pytest.raises(unijob.MissingContext, match="'user' is required"):
        jobs.note.enqueue(1)


@pytest.mark.parametrize("style", ["setter", "context manager"])
def test_other_state_is_carried_and_put_back(job_queue, style):
    state, saw = threading.local(), []

    def set_it(value):
        state.value = value

    @contextmanager
    def scoped(value):
        earlier, state.value = state.value, value
        try:
            yield
        finally:
            state.value = earlier

    @unijob.job(name=f"carried.{style[0]}")
    def looks():
        saw.append(state.value)
        state.value = "meddled"

    unijob.carry("state", get=lambda: state.value, restore=set_it if style == "setter" else scoped)
    for state.value in ("first", None):
        looks.enqueue()
    state.value = "the test's"
    job_queue.drain()
    assert (saw, state.value) == (["first", None], "the test's")


@dataclass
class Row:
    tenant: str | None = None


def test_loaders_may_be_async_and_see_the_context(job_queue):
    async def load(_):
        await asyncio.sleep(0)
        return Row(jobs.tenant.get())

    unijob.register_type(Row, "row", encode=lambda row: None, decode=load)
    got = []
    takes = unijob.job(name="takes.rows")(lambda rows: got.extend([rows]))

    def enqueue():
        jobs.tenant.set("acme")
        takes.enqueue({"a": [Row(), Row()]})

    copy_context().run(enqueue)
    job_queue.drain()
    assert got == [{"a": [Row("acme"), Row("acme")]}]


def test_log_records_show_the_job_and_arguments_only_when_asked(caplog):
    caplog.handler.addFilter(unijob.LogFields())
    caplog.handler.setFormatter(
        logging.Formatter("%(job_name)s %(job_attempt)s %(job_tenant)s %(job_context)s %(message)s")
    )
    caplog.set_level(logging.DEBUG)
    logs = unijob.job(name="logs")(lambda secret: logging.getLogger("shop").info("inside"))

    def enqueue():
        jobs.tenant.set("ac\nme")
        logs.enqueue("hunter2")

    try:
        copy_context().run(enqueue)
        assert "logs 1 ac\\nme tenant=ac\\nme inside" in caplog.text
        assert "- - - - logs[" in caplog.text
        assert "hunter2" not in caplog.text
        unijob.configure("inline://", log_arguments=True)
        logs.enqueue("hunter2")
        assert "hunter2" in caplog.text
    finally:
        caplog.handler.filters.clear()
        caplog.handler.setFormatter(None)


def test_an_inline_async_job_runs_on_the_loop_that_awaits_it():
    loops = []

    @unijob.job
    async def which():
        loops.append(asyncio.get_running_loop())
        jobs.on_the_loop.enqueue("nested")

    async def view():
        await which.aenqueue()
        return asyncio.get_running_loop()

    assert [asyncio.run(view())] == loops
    assert journal.read()[0].mark == "nested"
