"""The store's part in sending and running a job. `unijob._config.middleware` says when each function is called."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from msgspec.structs import replace

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import Settings
from unijob._enqueue.prepared import limit_key
from unijob._execute import rules
from unijob._execute.execute import NotSettled
from unijob._execute.outcome import Outcome
from unijob._features.limits.middleware import Key
from unijob._features.results import records
from unijob._hooks.events import emit
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError, UnijobError, UnsupportedOption
from unijob.store import factory
from unijob.store.base import Store

log = logging.getLogger("unijob")


def vet(new: Settings) -> None:
    factory.find(new)


def refusal(job: Declaration, adapter: Adapter) -> Exception | None:
    options = job.options
    for option in ("limit", "keep_result"):
        if getattr(options, option) and option not in options.optional and not _store_for(adapter):
            why = f"{adapter.name} has no delays, which that needs." if factory.find() else factory.why_none()
            return UnsupportedOption(
                f"{job.name}: the option {option} needs a store. {why} "
                f"Or let the job run without it: optional=[{option!r}]."
            )
    return None


@contextmanager
def sending(envelopes: Sequence[Envelope]) -> Iterator[Sequence[Envelope]]:
    """With the store down, jobs are sent all the same. None is dropped, and the worker holds the limit."""
    store, admitted = factory.find(), []
    noted: list[tuple[Declaration, Envelope]] = []
    for envelope in envelopes:
        job, wanted = registry.find(envelope.job), True
        if store and job and job.options.uses_store:
            with _logging_failure("noted as sent") as failures:
                wanted = not (key := _discarding(store, job, envelope)) or key.admit()
                if job.options.keep_result:
                    records.note(store, job, envelope, "waiting" if wanted else "discarded")
                noted += [(job, envelope)] if wanted else []
            store = None if failures else store
        if wanted:
            admitted.append(envelope)
        else:
            emit("discarded", envelope)
    sent = True
    try:
        yield admitted
    except BaseException:
        sent = False
        raise
    finally:
        with _logging_failure("noted as sent"):
            for job, envelope in noted:
                if store and (key := _discarding(store, job, envelope)):
                    key.confirm() if sent else key.uncount()
                if store and job.options.keep_result and not sent:
                    records.note(store, job, envelope, "unknown")


def running(job: Declaration, envelope: Envelope, adapter: Adapter, run: Callable[[], Outcome]) -> Outcome:
    if refused := refusal(job, adapter):
        return Outcome.of("parked", envelope, refused)
    if not (store := _store_for(adapter)):
        return run()
    limit = job.options.limit
    if limit and limit.key and not envelope.limit_key:  # it was sent before the job had this limit
        try:
            envelope = envelope.replace(limit_key=limit_key(job, *job.codec.decode(envelope.arguments)))
        except Exception as error:
            return rules.after_error(job, envelope, error, adapter)
    with ExitStack() as slot:
        try:
            if limit:
                key = Key(store, job.name, limit, envelope)
                if not key.take(adapter):
                    return Outcome("blocked", envelope)
                slot.enter_context(key.held(adapter))
            if job.options.keep_result:
                records.note(store, job, envelope, "running")
        except (StoreError, BrokerError, UnsupportedOption) as error:
            if adapter.in_caller:
                return Outcome.of("parked", envelope, error)
            log.warning("%s[%s] waits for the store. %s", job.name, envelope.id, error)
            return Outcome("postponed", envelope.replace(run_at=_clock.now() + timedelta(seconds=timings.store_retry)))
        try:
            outcome = run()
        except NotSettled:  # its worker has cut it off, and gives it back
            ended(job, Outcome("interrupted", envelope), adapter)
            raise
        if outcome.runs_again and (discarding := _discarding(store, job, envelope)):
            with _logging_failure("noted as waiting"):  # before its slot is free, so that no new job slips in
                discarding.count()
    return replace(outcome, envelope=outcome.envelope.replace(limit_key=envelope.limit_key))


def ended(job: Declaration, outcome: Outcome, adapter: Adapter) -> None:
    if outcome.kind == "blocked" or not (store := _store_for(adapter)):
        return
    if job.options.keep_result:
        with _logging_failure(f"noted as {outcome.kind}"):
            records.note_outcome(store, job, outcome, adapter)
    if key := _discarding(store, job, outcome.envelope):
        with _logging_failure(f"noted as {outcome.kind}"):
            key.count() if outcome.runs_again else key.uncount()


def revived(envelope: Envelope) -> None:
    """A parked job is about to be sent again, by a command that may not have loaded it."""
    job = registry.find(envelope.job)
    with suppress(UnijobError):  # also where no store was ever made
        if (not job or job.options.keep_result) and (store := factory.find()):
            records.reopen(store, envelope.id)


def _store_for(adapter: Adapter) -> Store | None:
    """A job waits out a store's outage on its broker."""
    return factory.find() if adapter.in_caller or adapter.capabilities("default").delay else None


def _discarding(store: Store, job: Declaration, envelope: Envelope) -> Key | None:
    limit = job.options.limit
    return Key(store, job.name, limit, envelope) if limit and limit.on_conflict == "discard" else None


@contextmanager
def _logging_failure(what: str) -> Iterator[list[Exception]]:
    failures: list[Exception] = []
    try:
        yield failures
    except (StoreError, BrokerError) as error:
        failures.append(error)
        log.warning("A job is not %s in the store. %s", what, error)
