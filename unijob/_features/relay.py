"""Sending the rows that stay in an outbox, because their process died or their broker was down.

A row that fails stays claimed for a lease's length, so that it holds up no other.
"""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.outbox import Label, Outbox, OutboxRow, outboxes, wait_for_another_service
from unijob._enqueue.routing import route
from unijob._enqueue.rows import RowToSend, Unsent, in_batches, send_rows
from unijob._middleware import Middleware, Role
from unijob._runtime import runtime
from unijob._serialization.envelope import DEFAULT_QUEUE, Envelope
from unijob._serialization.parked import Failure, Parked
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import (
    BrokerError,
    ConfigurationError,
    MissingKey,
    StoreError,
    UnijobError,
    UnreadableMessage,
    UnsupportedOption,
)

log = logging.getLogger("unijob")

_FAILURES_OF_A_QUEUE = 3  # fewer in a row may be the rows' own fault
_MOST_SUSPECTS = 100_000


@dataclass
class _Troubles:
    """What this process remembers of sends that failed without an answer for each job."""

    silent: set[Adapter] = field(default_factory=set)
    """The backends whose last send did. They get one job at a time, until they take one."""
    suspects: dict[str, int] = field(default_factory=dict)
    """How often each row was in such a send. It goes alone from then on, so no other is sent again for its sake."""


class Relay(Middleware):
    @contextmanager
    def in_worker(self, role: Role) -> Iterator[None]:
        with ExitStack() as running:
            for outbox in outboxes():
                if role.once:
                    _empty(outbox)
                else:
                    relaying = Periodic("Relaying the outbox", partial(relay, outbox), timings.renew).start()
                    running.callback(relaying.stop, 1)  # what it has claimed is sent by another
            yield


def _empty(outbox: Outbox) -> None:
    """Wait until the rows that are there have had their turn."""
    give_up = time.monotonic() + timings.lease + timings.renew
    try:
        if any(label.may_be_ours() and not label.is_ours() for label in outbox.counts()):
            give_up += wait_for_another_service()
        while relay(outbox) and time.monotonic() < give_up:
            time.sleep(0.2)
    except (StoreError, BrokerError) as error:
        log.warning("Relaying the outbox failed. %s", error)


def relay(outbox: Outbox) -> bool:
    """Send the rows that are due. Returns whether this application had any rows."""
    labels = [label for label in outbox.counts() if label.may_be_ours()]
    if not labels:  # an idle relay only reads
        return False
    outbox.mark_seen()
    ours = {label for label in labels if label.is_ours()}
    if ours:
        outbox.keep(sorted(ours))
    grouped: dict[tuple[str, float], list[Label]] = defaultdict(list)
    for label in labels:
        overdue_by = 0 if label in ours else wait_for_another_service()
        grouped[label.backend, overdue_by].append(label)
    outage = None
    for (backend, overdue_by), alike in grouped.items():
        try:
            _Turn(outbox, backend).send_due(alike, overdue_by)
        except BrokerError as error:  # the other backends' rows still go
            outage = error
    outbox.close()  # a hook may have opened a SQLite file, which must not be open at a fork
    if outage:
        raise outage
    return True


class _Turn:
    """One backend's turn at having its rows sent."""

    def __init__(self, outbox: Outbox, backend: str) -> None:
        self._outbox, self._backend = outbox, backend
        self._troubles = runtime[_Troubles]
        self._failures_in_a_row = Counter[str]()
        """By queue, since a broker that refuses one job most likely refuses all of its queue."""
        self._store_is_down = False
        self._outage: BrokerError | None = None
        self._logged: set[str] = set()

    def send_due(self, labels: list[Label], overdue_by: float) -> None:
        """Raises `BrokerError` when the broker seems to be down."""
        end_of_turn = time.monotonic() + timings.lease
        while time.monotonic() < end_of_turn:
            # Later than this, the claim may run out during a send, and another relay would send the same rows.
            last_send = time.monotonic() + timings.lease * 2 / 3
            claimed = self._outbox.claim_due(labels, overdue_by)
            if not claimed:
                return
            for adapter, rows in self._read(claimed).items():
                self._send(adapter, rows, last_send)
            if self._outage:
                raise self._outage

    def _read(self, claimed: list[OutboxRow]) -> dict[Adapter, list[RowToSend]]:
        by_adapter: dict[Adapter, list[RowToSend]] = defaultdict(list)
        for row in claimed:
            try:
                envelope = _opened(row)
            except UnreadableMessage as error:
                self._park(row.id, Parked.unreadable(row.envelope.encode(), DEFAULT_QUEUE, str(error)))
                continue
            try:
                adapter, envelope = self._destination(envelope)
            except UnsupportedOption as error:
                self._park(row.id, settings().keys.park(envelope, Failure.of(error)))
            except Exception as error:  # a function for its backend may raise anything
                self._log_staying(error)
            else:
                by_adapter[adapter].append(RowToSend(row.id, envelope))
        return by_adapter

    def _destination(self, envelope: Envelope) -> tuple[Adapter, Envelope]:
        """A job whose backend is no longer configured follows today's route."""
        if self._backend in settings().names:
            adapter = settings().named(self._backend)
        else:
            routed = route(envelope, registry.options_of(envelope.job))
            adapter, envelope = routed.adapter, routed.envelope
        if adapter.in_process:
            raise ConfigurationError(f"The backend {self._backend!r} is {adapter.name} here, which cannot keep a job.")
        return adapter, envelope

    def _send(self, adapter: Adapter, rows: list[RowToSend], last_send: float) -> None:
        suspects, silent = self._troubles.suspects, self._troubles.silent
        waiting = deque(in_batches([row for row in rows if row.id not in suspects], adapter))
        suspected = sorted((row for row in rows if row.id in suspects), key=lambda row: suspects.get(row.id, 0))
        waiting.extend([row] for row in suspected)
        while waiting:
            batch = [row for row in waiting.popleft() if self._is_worth_trying(row)]
            if not batch:
                continue
            if adapter in silent and len(batch) > 1:
                waiting.appendleft(batch[1:])
                batch = batch[:1]
            unsent = send_rows(self._outbox, adapter, batch)
            if unsent:
                waiting.extendleft(reversed(self._after_failure(adapter, unsent, alone=len(batch) == 1)))
            else:
                self._after_success(adapter, batch)
            if time.monotonic() > last_send:
                return

    def _is_worth_trying(self, row: RowToSend) -> bool:
        if self._store_is_down and row.needs_the_store:
            return False
        return self._failures_in_a_row[row.envelope.queue] < _FAILURES_OF_A_QUEUE

    def _after_success(self, adapter: Adapter, batch: list[RowToSend]) -> None:
        self._note_answer(adapter)
        for row in batch:
            self._troubles.suspects.pop(row.id, None)
            self._failures_in_a_row[row.envelope.queue] = 0

    def _after_failure(self, adapter: Adapter, unsent: Unsent, *, alone: bool) -> list[list[RowToSend]]:
        """Returns the batches to try next."""
        error, refusal = unsent.error, unsent.refusal
        if refusal:
            self._note_answer(adapter)
            refused = [row for row in unsent.rows if row.envelope.id in refusal.refused]
            if refusal.for_good:
                for row in refused:
                    self._park(row.id, settings().keys.park(row.envelope, Failure.of(refusal)))
            else:
                self._log_staying(error)
            return [[row for row in unsent.rows if row.envelope.id not in refusal.refused]]
        if isinstance(error, BrokerError):
            self._troubles.silent.add(adapter)
            self._outage = error
        else:
            self._log_staying(error)
        if isinstance(error, StoreError) and alone:
            self._store_is_down = True
            return []
        suspects = self._troubles.suspects
        if len(suspects) > _MOST_SUSPECTS:  # other relays have sent most of them by now
            suspects.clear()
        for row in unsent.rows:
            suspects[row.id] = suspects.get(row.id, 0) + 1
        if not alone:
            return [[row] for row in unsent.rows]
        self._failures_in_a_row.update(row.envelope.queue for row in unsent.rows)
        return []

    def _note_answer(self, adapter: Adapter) -> None:
        self._troubles.silent.discard(adapter)
        self._outage = None

    def _park(self, row_id: str, record: Parked) -> None:
        try:
            self._failed_set().park(record)
        except UnijobError as error:
            self._log_staying(error)
            return
        self._outbox.delete([row_id])
        log.error("A job from the outbox cannot be sent, and is parked as %s. %s", record.id, record.error)

    def _failed_set(self) -> Adapter:
        """The row's own backend, or the first other one if that is no longer configured."""
        names = settings().names
        for name in [self._backend] if self._backend in names else names:
            adapter = settings().named(name)
            if not adapter.in_process:
                return adapter
        raise ConfigurationError("It cannot be sent, and no backend here can keep a parked job.")

    def _log_staying(self, error: Exception) -> None:
        """One line tells of all rows that fail alike."""
        if str(error) not in self._logged:
            self._logged.add(str(error))
            trace = None if isinstance(error, UnijobError) else error
            log.warning("A job stays in the outbox. %s", error, exc_info=trace)


def _opened(row: OutboxRow) -> Envelope:
    envelope = Envelope.loads(row.envelope)
    with suppress(MissingKey):  # then it is sent as it is
        return settings().keys.open(envelope)
    return envelope
