import pytest

import unijob
from unijob._execute.thread import _Pool
from unijob._runtime import runtime


@pytest.fixture
def own_hooks():
    """Takes back what a test registers or declares."""
    with runtime.isolated():
        yield


@pytest.fixture
def seen(own_hooks):
    """The names of the events so far."""
    names = []
    unijob.subscribe(lambda event: names.append(event.name))
    return names


@pytest.fixture(autouse=True)
def no_thread_job_outlives_its_test(monkeypatch):
    """One that ran later would write to the next test's journal."""
    pools, make = [], _Pool.__init__
    monkeypatch.setattr(_Pool, "__init__", lambda pool, *args: pools.append(pool) or make(pool, *args))
    yield
    for pool in pools:
        with pool._changed:
            pool.add, pool._ready, pool._delayed = lambda envelopes, front: None, [], []
            pool._changed.notify_all()
            pool._changed.wait_for(lambda pool=pool: not pool._threads, 2)
