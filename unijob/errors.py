"""Everything that unijob raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UnijobError(Exception):
    """The root of unijob's errors.

    When one ends `enqueue_all`, the first `sent` jobs are on the broker, the envelopes in `uncertain` may be, and no
    later one is.
    """

    sent: int = 0
    uncertain: tuple[Any, ...] = ()


class ConfigurationError(UnijobError, ValueError):
    """A URL, a setting or a declaration cannot be used."""


class InvalidOption(UnijobError, TypeError, ValueError):
    """An option is misspelt, or has a value that no backend could honour."""


class InvalidArguments(UnijobError, TypeError):
    """A call does not fit the job's signature."""


class UnsupportedOption(UnijobError):
    """The configured backend cannot honour an option."""


class SerializationError(UnijobError, TypeError, ValueError):
    """An argument cannot be sent, or cannot be rebuilt by the worker."""


class RecordNotFound(UnijobError, LookupError):
    """The database record that an argument stands for is gone. A registered type's `decode` raises it."""


class BrokerError(UnijobError):
    """The broker could not be reached, or refused a request."""

    confirmed: frozenset[str] = frozenset()
    """Of a batch that was being sent, the ids of the jobs that the broker is known to have taken."""


class SendRefused(BrokerError):
    """The broker answered, and did not take the jobs whose ids are in `refused`. This is no outage.

    With `for_good`, it never will, as when a message is too large. A full queue may take them later. Of a job that is
    neither refused nor confirmed, nothing is known.
    """

    def __init__(
        self, message: str, *, refused: Iterable[str] = (), confirmed: Iterable[str] = (), for_good: bool = False
    ) -> None:
        super().__init__(message)
        self.refused = frozenset(refused)
        self.confirmed = frozenset(confirmed)
        self.for_good = for_good


class EnqueueError(BrokerError):
    """The broker did not confirm a send. After a timeout the job may still have been sent.

    After a commit, `unsent` holds the envelopes that were waiting for it and were not confirmed.
    """

    unsent: tuple[Any, ...] = ()
    refusal: SendRefused | None = None
    """The broker's answer, if it was reached and said no."""


class StoreError(UnijobError):
    """The store for limits, schedules and results could not be reached, or refused a request."""


class NoCurrentJob(UnijobError, RuntimeError):
    """`unijob.current()` was called outside a run."""


class UnknownJob(UnijobError):
    """A message names a job that this worker has not loaded."""


class UnreadableMessage(UnijobError):
    """A message is not an envelope that this release can read."""


class JobCrashed(UnijobError):
    """A run began and never ended, because its process died."""


class MissingContext(UnijobError, LookupError):
    """A value that `unijob.carry` requires is not set."""


class MissingKey(UnijobError):
    """A job is encrypted with a key that this process lacks."""


class StepError(UnijobError):
    """A job's steps cannot be resumed as they are written. The job is parked, whatever its rules say."""


class JobExpired(UnijobError):
    """A job had not begun its first run when it expired. It is the reason in the job's `discarded` event."""


class FlowError(UnijobError):
    """A member of a flow cannot run, because its flow or the value that it takes is not in the store."""


class JobCancelled(BaseException):
    """Raised in a running job by `unijob.cancel`. It passes through `except Exception`."""

    def __init__(self, message: str = "the job was cancelled") -> None:
        super().__init__(message)


class JobTimeout(BaseException):
    """Raised in a job that reaches its timeout. It passes through `except Exception`."""

    def __init__(self, message: str = "the job reached its timeout") -> None:
        super().__init__(message)


class Skip(BaseException):
    """Raise it in a `before_enqueue` hook to halt the enqueue, or in a run to end it as discarded."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, with a leading space, or nothing."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, list(known), n=1))


@contextmanager
def needs_extra(who: str, extra: str) -> Iterator[None]:
    """Around the imports that an extra brings."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigurationError(f'{who} needs {error.name}. Run: pip install "unijob[{extra}]"') from error
