"""Moving waiting and parked jobs from one backend to another."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from unijob import _clock
from unijob._config import registry
from unijob._config.settings import settings
from unijob._moving.adoption import convert
from unijob._seam.base import Adapter, Counts
from unijob._seam.waiting import Native, Waiting
from unijob._send.enqueue import BATCH_BYTES
from unijob._send.refusal import honoured
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Failure, Parked
from unijob.errors import UnijobError, UnreadableMessage

_UNNAMED = "?"
_MOST_REASONS = 200  # an error's text may differ for each job


class Line(NamedTuple):
    """What a report counts jobs by."""

    queue: str
    job: str
    state: str
    reason: str = ""
    selected: bool = True


class _Stays(Exception):
    def __init__(self, job: str, reason: str, *, selected: bool = True) -> None:
        self.job, self.reason, self.selected = job, reason, selected


@dataclass
class Migration:
    source: Adapter
    target: Adapter
    queues: Sequence[str]
    pattern: str | None = None
    native: bool = False
    dry_run: bool = False
    advance: Callable[[], None] = lambda: None
    """Called for each message that was looked at."""
    moved: Counter[Line] = field(default_factory=Counter)
    left: Counter[Line] = field(default_factory=Counter)
    _delayed_seen: Counter[str] = field(default_factory=Counter)

    @property
    def complete(self) -> bool:
        return not any(line.selected for line in self.left)

    def run(self, before: dict[str, Counts]) -> dict[str, Counts]:
        """Takes the source's counts, and returns them as they are afterwards."""
        self.source.sweep_waiting(self.queues, self._choose, self._move)
        self.source.sweep_parked(self._move_parked)
        after = self.source.counts(self.queues)
        for queue in self.queues:
            stayed = sum(n for line, n in self.left.items() if (line.queue, line.state) == (queue, "delayed"))
            unseen = min((before[queue].delayed or 0) - self._delayed_seen[queue], (after[queue].delayed or 0) - stayed)
            if unseen > 0:  # Celery's and Dramatiq's own delayed tasks wait inside a worker
                reason = "workers hold them; stop those, and run this again with --native"
                self.left[Line(queue, _UNNAMED, "delayed", reason, self.native)] = unseen
        return after

    def _choose(self, waiting: Waiting) -> Envelope | None:
        self.advance()
        self._delayed_seen[waiting.queue] += waiting.delayed
        try:
            envelope = self._fitted(self._read(waiting.content))
        except _Stays as stays:
            self._leave(waiting.queue, "delayed" if waiting.delayed else "ready", stays)
            return None
        if self.dry_run:
            self._count(envelope)
        return None if self.dry_run else envelope

    def _move(self, envelopes: list[Envelope]) -> None:
        start = size = 0
        for end, envelope in enumerate(envelopes, 1):
            size += len(envelope.sealed or envelope.arguments)
            if end == len(envelopes) or end - start >= self.target.batch_size or size >= BATCH_BYTES:
                self.target.send(envelopes[start:end])
                start, size = end, 0
        for envelope in envelopes:
            self._count(envelope)

    def _move_parked(self, parked: Parked) -> bool:
        if parked.queue not in self.queues:
            return False
        self.advance()
        try:
            self._select(parked.job or _UNNAMED)
            if parked.job:
                self._fitted(self._read(parked.payload))
        except _Stays as stays:
            self._leave(parked.queue, "parked", stays)
            return False
        if not self.dry_run:
            self.target.park(parked)
        self.moved[Line(parked.queue, parked.job or _UNNAMED, "parked")] += 1
        return not self.dry_run

    def _read(self, content: str | bytes | Callable[[], Native | str]) -> Envelope:
        found = self._decode(content) if callable(content) else content
        if isinstance(found, Native):
            return self._convert(found)
        try:
            envelope = Envelope.loads(found)
        except UnreadableMessage as error:
            raise _Stays(_UNNAMED, str(error), selected=self.pattern is None) from None
        self._select(envelope.job)
        return envelope

    def _decode(self, read: Callable[[], Native | str]) -> Native | str:
        if not self.native:
            raise _Stays(_UNNAMED, "native tasks move only with --native", selected=False)
        try:
            return read()
        except Exception as error:  # its text may quote the message
            raise _Stays(_UNNAMED, f"the backend's decoder cannot read it ({type(error).__name__})") from None

    def _convert(self, native: Native) -> Envelope:
        job = registry.find(native.name)
        self._select(native.name, *([job.name] if job else []))
        if native.ties or native.expires:
            raise _Stays(native.name, f"it {native.ties or 'expires, which a job cannot'}")
        try:
            return settings().keys.seal(convert(native))
        except Exception as error:  # a function for its queue may raise anything
            raise _Stays(native.name, str(error if isinstance(error, UnijobError) else Failure.of(error))) from None

    def _select(self, *names: str) -> None:
        if self.pattern and not any(fnmatchcase(name, self.pattern) for name in names):
            raise _Stays(names[0], "not selected", selected=False)

    def _fitted(self, envelope: Envelope) -> Envelope:
        try:
            return honoured(envelope, registry.options_of(envelope.job), self.target)
        except UnijobError as error:
            raise _Stays(envelope.job, str(error).removeprefix(f"{envelope.job}: ")) from None

    def _count(self, envelope: Envelope) -> None:
        delayed = envelope.run_at and envelope.run_at > _clock.now()
        self.moved[Line(envelope.queue, envelope.job, "delayed" if delayed else "ready")] += 1

    def _leave(self, queue: str, state: str, stays: _Stays) -> None:
        line = Line(queue, stays.job, state, stays.reason, stays.selected)
        if line not in self.left and len(self.left) >= _MOST_REASONS:
            line = line._replace(job=_UNNAMED, reason="other reasons")
        self.left[line] += 1
