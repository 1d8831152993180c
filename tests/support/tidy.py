import pytest

from unijob._enqueue import transactions
from unijob._hooks import context, events, hooks


@pytest.fixture
def own_hooks():
    """Takes back the hooks, listeners and carried values that a test registers."""
    lists = [(each, list(each)) for each in (hooks._registered, events._listeners, transactions.finders)]
    carried = dict(context._carried)
    yield
    for each, before in lists:
        each[:] = before
    context._carried.clear()
    context._carried.update(carried)


@pytest.fixture
def seen(own_hooks):
    """The names of the events so far."""
    names = []
    events.subscribe(lambda event: names.append(event.name))
    return names
