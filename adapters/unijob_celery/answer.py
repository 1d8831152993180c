"""What a task tells Celery about a delivery."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import Reject, Retry

from unijob.adapter import JobFailed, log_failure


@contextmanager
def answering(*, retries_fail: bool = False) -> Iterator[None]:
    """Stand around a delivery, and turn its errors into those that Celery acts on.

    Celery acknowledges a task that fails, so one whose outcome is not stored has to be rejected. With `retries_fail`,
    an attempt that is retried also fails in Celery's eyes, and not only a job that is parked.
    """
    try:
        yield
    except JobFailed as failed:
        if not (failed.parked or retries_fail):
            log_failure(failed)
            raise Retry(exc=failed) from None  # that only tells monitors, and sends nothing
        if logging.getLogger("celery.app.trace").disabled:  # dictConfig has done that, so Celery logs nothing
            log_failure(failed)
        raise
    except Exception as error:
        raise Reject(error, requeue=True) from error
