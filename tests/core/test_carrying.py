import asyncio
import threading
from contextvars import ContextVar, copy_context

import pytest

import unijob
from unijob._config.settings import settings
from unijob._hooks import context
from unijob_contract import journal
from unijob_contract.waiting import wait_for

pytestmark = pytest.mark.usefixtures("own_hooks")


def enqueue_with(variable, value, job):
    def enqueue():
        variable.set(value)
        return job.enqueue()

    return copy_context().run(enqueue)


def test_another_value_under_a_carried_name_is_refused():
    unijob.carry(ContextVar("account"), required=True)
    with pytest.raises(unijob.ConfigurationError, match=r"already carried as 'account', by .*test_carrying"):
        unijob.carry(ContextVar("account"))
    with pytest.raises(unijob.ConfigurationError, match="already carried"):
        unijob.carry("account", get=list, restore=print)


def test_a_variable_that_is_carried_twice_stays_required():
    unijob.carry(account := ContextVar("account"), required=True)
    unijob.carry(account)
    with pytest.raises(unijob.MissingContext):
        unijob.job(print, name="carried.twice").enqueue()


def test_a_module_that_is_loaded_twice_sends_the_variable_that_is_set(job_queue):
    variables = [ContextVar("account"), ContextVar("account")]
    for variable in variables:
        unijob.carry(variable)
    sent = enqueue_with(variables[0], "acme", unijob.job(print, name="loaded.twice"))
    assert context.stored(sent) == {"account": "acme"}


@pytest.mark.parametrize(
    ("given", "runs", "asked"),
    [({}, 2, 1), ({"required": True}, 2, 0), ({"distinct": True}, 2, 0), ({"distinct": False}, 1, 0)],
)
def test_calls_that_differ_in_a_value_that_counts_are_debounced_apart(job_queue, caplog, given, runs, asked):
    unijob.carry(account := ContextVar("account"), **given)
    job = unijob.job(lambda: journal.write(account.get()), name="apart", debounce=unijob.Debounce(1))
    for name in ("acme", "acme", "zenith"):
        enqueue_with(account, name, job)
    job_queue.drain(advance=2)

    assert journal.marks() == ["acme", "zenith"][-runs:]
    assert caplog.text.count("'account' count as different work") == asked
    assert sum("'account'" in question for question in context.open_questions("apart")) == asked


@pytest.mark.parametrize("on_the_loop", ["works", "raises"])
def test_async_jobs_that_share_a_loop_keep_their_own_thread_state(on_the_loop):
    unijob.configure("thread://")
    state, seen, both = threading.local(), {}, asyncio.Barrier(2)

    def restore(value):
        if on_the_loop == "raises" and threading.current_thread().name == "unijob-loop":
            raise RuntimeError("as Django's ORM does")
        state.account = value

    def get():
        return getattr(state, "account", None)

    @unijob.job(name="state.child")
    def child(sender):
        seen[f"child of {sender}"] = get()

    @unijob.job(name="state.parent")
    async def parent(name):
        await both.wait()
        seen[name] = get()
        await asyncio.create_task(child.aenqueue(name))

    unijob.carry("account", get=get, restore=restore)
    for state.account in ("acme", "zenith"):
        parent.enqueue(state.account)
    wait_for(lambda: len(seen) == 4 or settings().adapter.parked)

    assert (seen["child of acme"], seen["child of zenith"]) == ("acme", "zenith")
    assert (seen["acme"], seen["zenith"]) == (("acme", "zenith") if on_the_loop == "works" else (None, None))
