"""Where a job is in its steps: what earlier runs saved, and what this one adds."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._job.run import Stopping
from unijob._serialization import values
from unijob._serialization.annotated import AnnotatedClasses, signature_of
from unijob._serialization.arguments import too_large
from unijob._serialization.envelope import Envelope
from unijob.errors import SerializationError, StepError

log = logging.getLogger("unijob")

current_step_log: ContextVar["StepLog"] = ContextVar("unijob.current_step_log")


class Interrupted(BaseException):
    """Unwinds a job at a checkpoint, so that it can resume there."""


class SavedStep(msgspec.Struct):
    """One step: its encoded value if it is done, and otherwise its encoded cursor."""

    name: str
    done: bool
    data: Any


@dataclass
class OpenStep:
    """The step that is running."""

    saved: SavedStep
    named: AnnotatedClasses
    isolated: bool
    cursor: Any


class StepLog:
    def __init__(self, job: Declaration, delivered: Envelope, stopping: Stopping) -> None:
        self.delivered = delivered
        self.stopping = stopping
        self.interrupted = False
        self.misuse: StepError | None = None
        self._job = job
        self._began = time.monotonic()
        self._steps: list[SavedStep] | None = None
        self._reached = 0
        self._open: OpenStep | None = None
        self._advanced = False
        self._after_isolated = self._resumed = False
        self._coming = ""
        self.last_finished: str | None = None
        """The last step that this run has finished."""

    def begin(
        self, name: str, function: Callable[..., object], start: object, *, isolated: bool
    ) -> OpenStep | tuple[Any]:
        """Enter a step, or return the value that it had when an earlier run finished it."""
        saved, named = self._next(name), self._annotated(function, start)
        if saved and saved.done:
            self._reached += 1
            return (self._decode(saved, named),)
        self._coming = name
        if self._advanced and (isolated or self._after_isolated):
            self._interrupt()
        if self._advanced or self.interrupted:
            self.checkpoint()
        if self.delivered.progress and not self._advanced and not self._resumed:
            self._resumed = True
            log.info("%s[%s] resumes at the step %r.", self._job.name, self.delivered.id, name)
        if saved is None:
            saved = SavedStep(name, False, self._encode(name, start, named))
            self._saved().append(saved)
        self._reached += 1
        self._open = OpenStep(saved, named, isolated, self._decode(saved, named))
        return self._open

    @property
    def position(self) -> tuple[str, Any] | None:
        """The running step's name and cursor."""
        return (self._open.saved.name, self._open.cursor) if self._open else None

    def note_cursor(self, step: OpenStep) -> None:
        data = self._encode(step.saved.name, step.cursor, step.named)
        self._advanced |= data != step.saved.data
        step.saved.data = data

    def checkpoint(self) -> None:
        due = time.monotonic() - self._began >= self._job.options.save_every.total_seconds()
        if self.interrupted or self.stopping() or (self._advanced and due):
            self._interrupt()

    def finish(self, step: OpenStep, value: object) -> None:
        if self.interrupted:  # the step swallowed that, and is not done
            raise Interrupted
        try:
            data = self._encode(step.saved.name, value, step.named)
            # What a flow's member takes from the one before stays in the store, and is not in its message.
            arguments = 0 if self.delivered.flow else len(self.delivered.arguments)
            if len(msgspec.json.encode([self._steps, data])) + arguments > settings().max_size:
                raise too_large(f"{self._job.name}, step {step.saved.name!r}", settings().max_size)
        except SerializationError as error:  # a retry would only do the finished work again
            self.misuse = StepError(str(error))
            raise self.misuse from None
        step.saved.data, step.saved.done = data, True
        self._advanced, self._after_isolated, self.last_finished = True, step.isolated, step.saved.name

    def leave(self, step: OpenStep) -> None:
        self._open = None
        if not step.saved.done:
            with suppress(SerializationError):  # then the last cursor that could be saved stands
                self.note_cursor(step)  # it may have been changed in place

    def envelope(self) -> Envelope:
        """The delivered one with this run's progress. A job that gets on starts its counts afresh."""
        if not self._advanced:
            return self.delivered
        return self.delivered.replace(progress=msgspec.Raw(msgspec.json.encode(self._steps)), failures=(), crashes=0)

    def _next(self, name: str) -> SavedStep | None:
        steps = self._saved()
        if self._open:
            self._misused(
                f"the step {name!r} began while {self._open.saved.name!r} was running; "
                "steps run one after another, so expected that one to end first"
            )
        if any(each.name == name for each in steps[: self._reached]):
            self._misused(f"the step {name!r} came twice; expected a name of its own for each step")
        if self._reached >= len(steps):
            return None
        expected = steps[self._reached].name
        if expected != name:
            self._misused(
                f"its steps have changed since it was saved: expected {expected!r} as step {self._reached + 1}, "
                f"and found {name!r}; restore the order, or discard it and enqueue it anew"
            )
        return steps[self._reached]

    def _saved(self) -> list[SavedStep]:
        if self._steps is None:
            try:
                self._steps = msgspec.json.decode(self.delivered.progress or b"[]", type=list[SavedStep])
            except msgspec.DecodeError as error:
                self._misused(f"its saved progress cannot be read ({error})")
        return self._steps

    def _interrupt(self) -> NoReturn:
        if not self.interrupted:
            where = "in" if self._open else "before"
            log.info("%s[%s] stops %s the step %r.", self._job.name, self.delivered.id, where, self._coming)
        self.interrupted = True
        raise Interrupted

    def _misused(self, reason: str) -> NoReturn:
        self.misuse = StepError(f"{self._job.name}: {reason}.")
        raise self.misuse

    def _annotated(self, function: Callable[..., object], start: object) -> AnnotatedClasses:
        """A cursor or a value may be of a class that the job's or the step's annotations name, or that `start` has."""
        hints: list[tuple[object, dict[str, Any]]] = [(type(start), {})]
        for each in (self._job.function, function):
            with suppress(ValueError):  # a built-in has no signature
                signature, names = signature_of(each)
                hints += [(part.annotation, names) for part in signature.parameters.values()]
                hints.append((signature.return_annotation, names))
        return AnnotatedClasses(*hints)

    def _encode(self, step: str, value: object, named: AnnotatedClasses) -> object:
        try:
            return values.Encoder(settings().max_size).encode(value, named)
        except values.TooLarge:
            raise too_large(f"{self._job.name}, step {step!r}", settings().max_size) from None
        except values.Refused as refused:
            raise refused.explain(f"{self._job.name}: in the step {step!r}, the cursor or value") from None

    def _decode(self, saved: SavedStep, named: AnnotatedClasses) -> Any:
        try:
            return values.decode(saved.data, named)
        except values.Refused as refused:
            raise refused.explain(f"{self._job.name}: in the step {saved.name!r}, the cursor or value") from None
