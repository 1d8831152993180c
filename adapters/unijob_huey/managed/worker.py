"""Huey's consumer, fed from an consumer."""

from typing import Any

from huey import Huey
from huey.api import Task
from huey.consumer import Consumer
from huey.storage import BlackHoleStorage

from unijob.adapter import Worker
from unijob_engine.consumer import Delivery, Ticket, set_log_level
from unijob_engine.lease_consumer import LeaseConsumer, Store
from unijob_huey.managed import message


def work(name: str, store: Store, worker: Worker) -> None:
    set_log_level(worker.log_level, "huey")
    with LeaseConsumer(store, worker) as consumer:
        theirs = _Consumer(_Huey(name, consumer), workers=worker.concurrency, periodic=False)
        theirs.start()
        worker.stopping.wait()
        theirs.stop(graceful=True)


class _Task(Task):
    def __init__(self, delivery: Delivery, consumer: LeaseConsumer) -> None:
        sent = message.read(delivery.item)
        self.ticket = Ticket(consumer, delivery, sent.args[0])
        super().__init__(id=sent.id)
        self.name = sent.name

    def execute(self) -> None:
        self.ticket.run()

    def __repr__(self) -> str:
        return f"{self.name}: {self.id}"


class _NoResults(BlackHoleStorage):
    """Results, revocations and Huey's schedule are not used, so they cost no request."""

    blocking = True  # `dequeue` does its own waiting


class _Huey(Huey):
    def __init__(self, name: str, consumer: LeaseConsumer) -> None:
        super().__init__(name, results=False, storage_class=_NoResults)
        self._consumer = consumer

    def dequeue(self) -> _Task | None:
        return self._consumer.take(lambda delivery: _Task(delivery, self._consumer))

    def is_revoked(self, task: Any, timestamp: object = None, peek: bool = True) -> bool:
        return False

    def ack(self, task: Any) -> None:
        task.ticket.release()


class _Consumer(Consumer):
    def _set_signal_handlers(self) -> None:
        """`unijob worker` has the signals."""
