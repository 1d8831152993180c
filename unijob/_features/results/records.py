"""Writing and reading what became of a job."""

import logging
from collections.abc import Collection
from datetime import timedelta
from typing import Literal

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import control_message, later, worker_name
from unijob._features.pause.control import keep_copy
from unijob._hooks.events import printable
from unijob._job.outcome import Outcome
from unijob._job.run import Report
from unijob._middleware import Execution
from unijob._serialization.envelope import JOB_ID, Envelope, Instant
from unijob._serialization.parked import Failure
from unijob._timings import timings
from unijob.errors import ConfigurationError, MissingKey, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

State = Literal["waiting", "running", "succeeded", "failed", "discarded", "cancelled", "unknown"]

FINISHED = ("succeeded", "failed", "discarded")
RECORD = "unijob.record"

_STATES: dict[str, State] = {
    "succeeded": "succeeded",
    "parked": "failed",
    "discarded": "discarded",
    "cancelled": "cancelled",
}
_UNFINISHED_KEPT = timedelta(days=7)
_MOST_ATTEMPTS = 20


class Attempt(msgspec.Struct, omit_defaults=True):
    """One run of a job. It has no end while it lasts, or if it was cut off, and no start if it was refused."""

    number: int
    worker: str | None = None
    started_at: Instant | None = None
    ended_at: Instant | None = None
    outcome: str | None = None
    has_error: bool = False
    """Whether it has added to the record's `errors`."""

    @property
    def seconds(self) -> float | None:
        if not (self.started_at and self.ended_at):
            return None
        return (self.ended_at - self.started_at).total_seconds()


class StoredResult(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the store holds of a job that has `keep_result`, or of a flow."""

    job: str
    state: State
    changed_at: Instant
    kept_until: Instant
    enqueued_at: Instant
    started_at: Instant | None = None
    attempted_at: Instant | None = None
    workers: list[str] = []
    """The worker of each attempt."""
    errors: list[Failure] = []
    attempts: list[Attempt] = []
    """The latest runs. Releases up to 0.3.0 keep only their errors."""
    value: str | Failure | None = None
    call: str | None = None
    """The envelope, for a job that asks for that."""
    cancelled: bool = False
    """A cancelled job's state is stored as "discarded", which every release can read."""
    progress: Report | None = None
    returned_by: list[str] = []
    """For a flow, the jobs whose values its own may hold."""


def read(store: Store, id: str) -> StoredResult | None:
    if not JOB_ID.match(id):
        return None
    try:
        return _decode(store.read(f"result:{id}"))
    except MissingKey:
        raise MissingKey(f"The result of {id} is encrypted; add its key to configure(keys=...).") from None


def note(store: Store, job: Declaration, envelope: Envelope, state: State) -> StoredResult:
    """Note a job's state, and return its record as it now is."""
    return write(store, envelope.id, _news(job, envelope, state), envelope.attempt, in_flow=bool(envelope.flow))


def amend(store: Store, id: str, states: Collection[State], **changes: object) -> None:
    """Change a record, if there is one in one of those states."""

    seen = _decode(store.peek(f"result:{id}"))
    if not seen or seen.state not in states:
        return

    def change(stored: bytes | None) -> tuple[bytes, float, None]:
        record = _decode(stored) or seen  # it may have expired since
        if record.state in states:
            record = msgspec.structs.replace(record, **changes)
        return *_encode(record), None

    store.change(f"result:{id}", change)


def forget(store: Store, id: str) -> None:
    store.change(f"result:{id}", lambda stored: (b"{}", 0, None))


def note_outcome(store: Store, execution: Execution, outcome: Outcome) -> None:
    job, adapter, envelope = execution.job, execution.adapter, outcome.envelope
    news = _news(job, envelope, _STATES.get(outcome.kind, "waiting"))
    news.value = outcome.result
    if outcome.error:
        news.errors = [outcome.error]
    news.attempts = [
        Attempt(
            execution.envelope.attempt, ended_at=news.changed_at, outcome=outcome.kind, has_error=bool(outcome.error)
        )
    ]
    if isinstance(outcome.result, Failure):
        log.error(
            "%s[%s] succeeded, but its value is not kept: %s", job.name, envelope.id, printable(str(outcome.result))
        )
    try:
        write(store, envelope.id, news)
    except StoreError:
        if news.state not in FINISHED or adapter.in_caller:
            raise
        # It waits on the broker, so that the job need not run again, nor its worker wait.
        late = control_message(RECORD, adapter, envelope.queue, timings.store_retry, (envelope.id, news))
        keep_copy(adapter, late)
        execution.follow_ups.append(late)


def note_end_of_unknown(store: Store, outcome: Outcome) -> None:
    """This worker lacks the job's options, so it only changes the record that the sender wrote, if there is one."""
    cancelled = outcome.kind == "cancelled"
    state = "failed" if outcome.kind == "parked" else "discarded"
    errors = [outcome.error] if outcome.error else []
    store.vet()
    changes = {"state": state, "cancelled": cancelled, "errors": errors, "attempts": [], "changed_at": _clock.now()}
    amend(store, outcome.envelope.id, ["waiting", "running"], **changes)


def reopen(store: Store, id: str) -> None:
    """A parked job is retried, so its record has to last as long as a waiting job's."""
    if record := _decode(store.peek(f"result:{id}")):
        now = _clock.now()
        until = now + _UNFINISHED_KEPT + (record.kept_until - record.changed_at)
        amend(store, id, ["failed"], state="waiting", changed_at=now, kept_until=until)


def record_late(message: Envelope, adapter: Adapter) -> None:
    """Store a result that has waited out the store's outage on the broker."""
    try:
        id, news = msgspec.json.decode(settings().keys.open(message).arguments, type=tuple[str, StoredResult])
        write(settings().require_store("A result"), id, news, late=True)
    except msgspec.DecodeError:
        return
    except (StoreError, ConfigurationError, MissingKey) as error:
        log.warning("A result cannot be stored yet. %s", error)
        again = later(message, timings.store_retry)
        keep_copy(adapter, again)
        adapter.resend([again])


def _news(job: Declaration, envelope: Envelope, state: State) -> StoredResult:
    now, kept = _clock.now(), job.options.keep_result or timedelta()
    cancelled = state == "cancelled"
    if cancelled:
        state = "discarded"
    if state == "unknown":  # its send has failed
        kept_until = now
    elif state in FINISHED:
        kept_until = now + kept
    else:
        kept_until = max(envelope.run_at or now, now) + _UNFINISHED_KEPT + kept
    return StoredResult(
        job=job.name,
        state=state,
        changed_at=now,
        kept_until=kept_until,
        enqueued_at=envelope.enqueued_at,
        call=envelope.dumps() if job.keeps_call else None,
        cancelled=cancelled,
    )


def write(
    store: Store, id: str, news: StoredResult, attempt: int = 1, *, late: bool = False, in_flow: bool = False
) -> StoredResult:
    """Merge the news into the job's record, and return the record as it now is."""

    def merge(stored: bytes | None) -> tuple[bytes, float, StoredResult]:
        try:
            old = _decode(stored) or msgspec.structs.replace(news, errors=[], attempts=[])
        except MissingKey:
            old = msgspec.structs.replace(news, errors=[], attempts=[])
        new = msgspec.structs.replace(
            news,
            started_at=old.started_at,
            attempted_at=old.attempted_at,
            workers=old.workers,
            progress=old.progress,
            errors=(old.errors + news.errors)[-_MOST_ATTEMPTS:],
            attempts=_attempts_with(old.attempts, news, attempt)[-_MOST_ATTEMPTS:],
        )
        if news.state == "running":
            new.started_at, new.attempted_at = old.started_at or news.changed_at, news.changed_at
            new.workers = [*old.workers[: attempt - 1], worker_name()]
        if (late and old.changed_at > news.changed_at) or (news.state == "unknown" and old.started_at):
            new = old  # a later run has written, or a send that was not confirmed did arrive
        if news.state not in FINISHED and (old.cancelled or (old.state, news.state) == ("succeeded", "waiting")):
            new = old  # it was cancelled as it waited, or has been sent a second time
        if in_flow and (old.state, news.state) == ("discarded", "waiting"):
            new = old  # its flow will not run this second copy, so nothing would end the record again
        return *_encode(new), new

    return store.change(f"result:{id}", merge)


def _attempts_with(attempts: list[Attempt], news: StoredResult, number: int) -> list[Attempt]:
    """Add the run that the news starts, or end the one that it ends."""
    if news.state == "running":
        return [*attempts, Attempt(number, worker_name(), news.changed_at)]
    if not news.attempts:
        return attempts
    [ended] = news.attempts
    if attempts and not attempts[-1].ended_at and attempts[-1].number == ended.number:
        *earlier, begun = attempts
        return [*earlier, msgspec.structs.replace(ended, worker=begun.worker, started_at=begun.started_at)]
    if ended.has_error:
        return [*attempts, ended]
    return attempts  # it was cancelled or put off before it began


def _encode(record: StoredResult) -> tuple[bytes, float]:
    """Return the record as it is stored, and its seconds to live."""
    return settings().keys.pack(record), (record.kept_until - _clock.now()).total_seconds()


def _decode(stored: bytes | None) -> StoredResult | None:
    if not stored:
        return None
    record = settings().keys.unpack(stored, StoredResult)
    return None if record.state == "unknown" else record
