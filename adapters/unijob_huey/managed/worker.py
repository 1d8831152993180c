"""Huey's consumer, fed by the engine."""

from typing import Any

from huey import Huey
from huey.api import Task
from huey.storage import BlackHoleStorage

from unijob.adapter import Worker
from unijob_engine.consumer import Delivery, Handle, set_log_level
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_huey.compat import ConsumerWithoutSignals
from unijob_huey.managed import message


def work(engine: Any, worker: Worker) -> None:
    set_log_level(worker.log_level, "huey")
    with LeaseConsumer(engine, worker) as consumer:
        theirs = ConsumerWithoutSignals(_Huey(engine.namespace, consumer), workers=worker.concurrency, periodic=False)
        theirs.start()
        worker.stopping.wait()
        theirs.stop(graceful=True)


class _Task(Task):
    def __init__(self, delivery: Delivery, consumer: LeaseConsumer) -> None:
        sent = message.read(delivery.item)
        self.handle = Handle(consumer, delivery, sent.args[0])
        super().__init__(id=sent.id)
        self.name = sent.name

    def execute(self) -> None:
        self.handle.run()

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
        task.handle.finish()
