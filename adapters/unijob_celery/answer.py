"""What a task tells Celery about a delivery."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import Reject

from unijob.adapter import JobFailed


@contextmanager
def answering() -> Iterator[None]:
    """Celery acknowledges a task that fails, so one whose outcome is not stored has to be rejected."""
    try:
        yield
    except JobFailed:
        raise
    except Exception as error:
        raise Reject(error, requeue=True) from error
