"""`dramatiq+redis://`. Dramatiq's priorities sort only what a worker holds, so each queue is ten Dramatiq queues."""

from collections.abc import Iterable, Sequence

from dramatiq import Consumer, MessageProxy

from unijob.adapter import Envelope, Waiting, Worker
from unijob_brokers.inbox import Claim, Inbox
from unijob_brokers.peeking import envelope_in
from unijob_brokers.redis.adapter import RedisAdapter
from unijob_brokers.redis.express import Command
from unijob_brokers.redis.shelf import Entry
from unijob_dramatiq.message import bodies, pushes, read, render, ticket_of
from unijob_dramatiq.worker import work


class DramatiqOnRedis(RedisAdapter):
    front = "L"

    def ready_key(self, queue: str, priority: int) -> str:
        return self.key(queue, priority)

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        name = f"{envelopes[0].queue}:{envelopes[0].priority}"
        return pushes(key, envelopes, lambda envelope, options: render(envelope, name, options))

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        with self.talking() as client:
            return [body and Waiting(queue, envelope_in(body) or body) for body in bodies(client, key, entries)]

    def forgets(self, key: str, item: bytes) -> list[Command]:
        return [[b"HDEL", f"{key}.msgs".encode(), item]]

    def message(self, claim: Claim) -> bytes:
        return self.ask([b"HGET", f"{self.ready_key(claim.queue, claim.priority)}.msgs".encode(), claim.item]) or b""

    def work(self, worker: Worker) -> None:
        with Inbox(self, worker) as inbox:
            work(lambda: _Consumer(self, inbox), worker)


class _Consumer(Consumer):
    def __init__(self, adapter: DramatiqOnRedis, inbox: Inbox) -> None:
        self._adapter = adapter
        self._inbox = inbox

    def __next__(self) -> MessageProxy | None:
        return self._inbox.take(self._read)

    def ack(self, message: MessageProxy) -> None:
        ticket = ticket_of(message)
        self._inbox.release(ticket.receipt, settled=ticket.settled)

    nack = ack

    def requeue(self, messages: Iterable[MessageProxy]) -> None:
        for message in messages:
            self.ack(message)

    def _read(self, claim: Claim) -> MessageProxy | None:
        # No body means that its lease ran out, and then its first worker finished it.
        body = self._adapter.message(claim)
        return read(body, claim.queue, lambda payload: self._inbox.ticket(payload, claim)) if body else None
