"""The pytest plugin. It adds one fixture, and does nothing in a suite that doesn't ask for it."""

from collections.abc import Iterator

import pytest

from unijob.testing.queue import JobQueue


@pytest.fixture
def job_queue() -> Iterator[JobQueue]:
    """Holds the jobs that the test enqueues, in place of any backend."""
    with JobQueue() as queue:
        yield queue
