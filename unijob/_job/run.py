"""What a job can know about its own run, and how it asks for another."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from typing import Any

from msgspec import Struct

from unijob._adapter.base import Adapter
from unijob._clock import Duration, duration
from unijob._serialization.envelope import Envelope
from unijob._serialization.loaded import LoadedArguments
from unijob.errors import NoCurrentJob

Stopping = Callable[[], bool]


def never() -> bool:
    return False


class Report(Struct, frozen=True):
    """How far a job has got."""

    done: int | float
    total: int | float | None = None
    message: str | None = None


def _without_a_result(done: object, total: object, message: object) -> None:
    _warn_once(current().name if running.get(None) else "A job")


@cache
def _warn_once(job: str) -> None:
    logging.getLogger("unijob").warning("%s reports its progress, which is kept only with keep_result=.", job)


class Run(Struct, frozen=True, kw_only=True):
    """One run of a job. `attempt` starts at 1 and grows with each retry."""

    id: str
    name: str
    queue: str
    priority: int
    attempt: int
    enqueued_at: datetime
    inline: bool
    """Whether the job runs in its enqueuer or in a test, whose connections it then shares."""
    envelope: Envelope
    _arguments: LoadedArguments | None = None
    _stopping: Stopping = never
    _report: Callable[[object, object, object], None] = _without_a_result

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, name={self.name!r}, queue={self.queue!r}, attempt={self.attempt})"

    @staticmethod
    def of(
        name: str, envelope: Envelope, adapter: Adapter, stopping: Stopping, arguments: LoadedArguments | None
    ) -> "Run":
        return Run(
            id=envelope.id,
            name=name,
            queue=envelope.queue,
            priority=envelope.priority,
            attempt=envelope.attempt,
            enqueued_at=envelope.enqueued_at,
            inline=adapter.in_caller or adapter.shares_callers_state,
            envelope=envelope,
            _arguments=arguments,
            _stopping=stopping,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The job's arguments by parameter name, with their defaults. Reading this before the run loads them early."""
        if self._arguments is None or self.envelope.sealed:  # this worker lacks the job, or its key
            return {}
        return self._arguments.by_name(in_a_message=bool(self.envelope.bridge))

    @property
    def stopping(self) -> bool:
        """Whether the worker has been asked to stop. A long job should then end soon, or use `unijob.step`."""
        return self._stopping()

    def report(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Say how far the job has got, for `unijob.result(id).progress`. Call it as often as you like."""
        self._report(done, total, message)


running: ContextVar[Run] = ContextVar("unijob.running")


def current() -> Run:
    """The run that this code is part of.

    log.info("attempt %d of %s", unijob.current().attempt, unijob.current().id)
    """
    run = running.get(None)
    if run is None:
        raise NoCurrentJob("unijob.current() works only inside a run. A plain call of a job is not one; enqueue it.")
    return run


class Later(BaseException):
    """Raise it in a job to run the job again after `wait`. It uses no attempt, and passes through `except Exception`.

    raise unijob.Later(30)
    """

    def __init__(self, wait: Duration) -> None:
        super().__init__(wait)
        self.wait = duration("wait", wait)
