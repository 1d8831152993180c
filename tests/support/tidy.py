import pytest

import unijob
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
