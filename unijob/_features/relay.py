"""Sending the rows that stay in an outbox, because their process died or their broker was down."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import try_to_send
from unijob._enqueue.outbox import Outbox, Row, outboxes
from unijob._enqueue.routing import route
from unijob._middleware import Middleware, Role
from unijob._serialization.envelope import DEFAULT_QUEUE, Envelope
from unijob._serialization.parked import Parked
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, MissingKey, StoreError, UnreadableMessage

log = logging.getLogger("unijob")

_FAILURES_OF_AN_OUTAGE = 3  # fewer in a row may be the rows' own fault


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
        while relay(outbox) and time.monotonic() < give_up:
            time.sleep(0.2)
    except (StoreError, BrokerError) as error:
        log.warning("Relaying the outbox failed. %s", error)


def relay(outbox: Outbox) -> bool:
    """Send the rows that are due. Returns whether there were any rows."""
    backends, outage = outbox.counts(), None  # an idle relay only reads
    if backends:
        outbox.mark_seen()
    for backend in backends:
        try:
            while rows := outbox.claim_due(backend):
                _send_claimed(outbox, backend, rows)
        except BrokerError as error:  # the other backends' rows still go
            outage = error
    if outage:
        raise outage
    return bool(backends)


def _send_claimed(outbox: Outbox, backend: str, rows: list[Row]) -> None:
    """A row that fails stays claimed for a lease's length, so that it holds up no other."""
    if len(rows) > 1:
        with suppress(Exception):
            _send(outbox, backend, rows)
    failures = 0
    while rows:
        try:
            _send(outbox, backend, [rows.pop(0)])
            failures = 0
        except StoreError:
            raise
        except Exception as error:
            failures += isinstance(error, BrokerError)
            if failures == _FAILURES_OF_AN_OUTAGE or (failures and not rows):
                if rows:
                    outbox.unclaim([row.id for row in rows])
                raise
            log.warning("A job stays in the outbox. %s", error, exc_info=not isinstance(error, BrokerError))


def _send(outbox: Outbox, backend: str, rows: list[Row]) -> None:
    """Those that are sent leave the table, and `rows`."""
    while rows:
        try:
            adapter, first = _read(backend, rows[0])
        except UnreadableMessage as error:
            message = rows[0].envelope.encode()
            settings().named(backend).park(Parked.unreadable(message, DEFAULT_QUEUE, str(error)))
            count = 1
        else:
            alike = (_read(backend, row)[1] for row in rows) if backend in settings().names else [first]
            try_to_send(adapter, batch := next(batches(alike, adapter.batch_size)))
            count = len(batch)
        outbox.delete([row.id for row in rows[:count]])
        del rows[:count]


def _read(backend: str, row: Row) -> tuple[Adapter, Envelope]:
    """A job whose backend is no longer configured follows today's route."""
    current, envelope = settings(), Envelope.loads(row.envelope)
    with suppress(MissingKey):  # then it is sent as it is
        envelope = current.keys.open(envelope)
    if backend in current.names:
        adapter = current.named(backend)
    else:
        routed = route(envelope, registry.options_of(envelope.job))
        adapter, envelope = routed.adapter, routed.envelope
    if adapter.in_process:
        raise BrokerError(f"The backend {backend!r} is {adapter.name} here, which cannot keep a job.")
    return adapter, envelope
