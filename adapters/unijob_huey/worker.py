"""Huey's consumer, fed from an inbox."""

from typing import Any

from huey import Huey
from huey.api import Task
from huey.consumer import Consumer
from huey.storage import BlackHoleStorage

from unijob.adapter import Worker
from unijob_brokers.inbox import Inbox, Store
from unijob_brokers.source import Claim, Ticket, set_log_level
from unijob_huey import message


def work(name: str, store: Store, worker: Worker) -> None:
    set_log_level(worker.log_level, "huey")
    with Inbox(store, worker) as inbox:
        consumer = _Consumer(_Huey(name, inbox), workers=worker.concurrency, periodic=False)
        consumer.start()
        worker.stopping.wait()
        consumer.stop(graceful=True)


class _Task(Task):
    def __init__(self, claim: Claim, inbox: Inbox) -> None:
        sent = message.read(claim.item)
        self.ticket = Ticket(inbox, claim, sent.args[0])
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
    def __init__(self, name: str, inbox: Inbox) -> None:
        super().__init__(name, results=False, storage_class=_NoResults)
        self._inbox = inbox

    def dequeue(self) -> _Task | None:
        return self._inbox.take(lambda claim: _Task(claim, self._inbox))

    def is_revoked(self, task: Any, timestamp: object = None, peek: bool = True) -> bool:
        return False

    def ack(self, task: Any) -> None:
        task.ticket.release()


class _Consumer(Consumer):
    def _set_signal_handlers(self) -> None:
        """`unijob worker` has the signals."""
