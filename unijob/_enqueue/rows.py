"""Sending the jobs of an outbox's rows, after their commit or by a relay. A job that is confirmed is not sent again."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from unijob._adapter.base import Adapter
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import try_to_send
from unijob._enqueue.outbox import BATCH, Outbox
from unijob._middleware import handler_for
from unijob._serialization.envelope import Envelope
from unijob.errors import BrokerError, EnqueueError, SendRefused


class RowToSend(NamedTuple):
    id: str
    envelope: Envelope

    @property
    def needs_the_store(self) -> bool:
        """The start of a flow cannot be sent while the store is down. A job can."""
        return handler_for(self.envelope) is not None


class Unsent(NamedTuple):
    """The rows of a batch that the broker did not confirm, and why."""

    rows: list[RowToSend]
    error: Exception

    @property
    def refusal(self) -> SendRefused | None:
        """The broker's answer, if it has said no to some of these."""
        refusal = self.error.refusal if isinstance(self.error, EnqueueError) else None
        if refusal and any(row.envelope.id in refusal.refused for row in self.rows):
            return refusal
        return None


def in_batches(rows: Sequence[RowToSend], adapter: Adapter) -> Iterator[list[RowToSend]]:
    """Split them, in order. A row that needs the store goes alone, so that it holds back no other."""
    for needs_the_store, group in groupby(rows, lambda row: row.needs_the_store):
        alike = list(group)
        most = 1 if needs_the_store else min(adapter.batch_size, BATCH)
        done = 0
        for envelopes in batches((row.envelope for row in alike), most):
            yield alike[done : done + len(envelopes)]
            done += len(envelopes)


def send_rows(outbox: Outbox, adapter: Adapter, batch: list[RowToSend]) -> Unsent | None:
    """Send one batch, and delete the rows that the broker confirms. Only the outbox's own failure is raised."""
    try:
        try_to_send(adapter, [row.envelope for row in batch])
    except Exception as error:
        confirmed = error.confirmed if isinstance(error, BrokerError) else frozenset()
        outbox.delete([row.id for row in batch if row.envelope.id in confirmed])
        return Unsent([row for row in batch if row.envelope.id not in confirmed], error)
    outbox.delete([row.id for row in batch])
    return None
