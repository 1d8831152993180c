"""The pytest plugin. It stands outside `unijob`, so that a suite without its fixture imports none of that."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from unijob.testing import JobQueue


@pytest.fixture
def job_queue() -> "Iterator[JobQueue]":
    """Holds the jobs that the test enqueues, in place of any backend."""
    from unijob.testing import JobQueue

    with JobQueue() as queue:
        yield queue
