"""Dramatiq's worker threads, fed by the engine.

Stock Dramatiq has a consumer for each queue, and each fetches ahead: urgent jobs then wait behind what it holds.
"""

from collections import defaultdict
from collections.abc import Callable
from queue import Empty
from types import SimpleNamespace
from typing import Any

import dramatiq
from dramatiq.worker import WorkerThread

from unijob_dramatiq import message
from unijob_engine.consumer import Consumer, Delivery, Handle, set_log_level

_POLL_MS = 200


def work(consumer: Consumer, body_of: Callable[[Delivery], bytes | None]) -> None:
    """`body_of` gives None for a message that is gone."""
    core, broker = consumer.worker, _Broker()
    feed: Any = _Feed(consumer, body_of)
    set_log_level(core.log_level, "dramatiq")
    threads = [
        WorkerThread(broker=broker, consumers=defaultdict(lambda: feed), work_queue=feed, worker_timeout=_POLL_MS)
        for _ in range(core.concurrency)
    ]
    for thread in threads:
        thread.start()
    while all(thread.is_alive() for thread in threads) and not core.stopping.wait(1):
        pass
    while alive := [thread for thread in threads if thread.is_alive()]:
        for thread in alive:  # again and again, since one that is just starting undoes it
            thread.stop()
        alive[0].join(_POLL_MS / 1000)


class _Feed:
    """To a worker thread, both its queue of work and its consumer."""

    def __init__(self, consumer: Consumer, body_of: Callable[[Delivery], bytes | None]) -> None:
        self._consumer, self._body_of = consumer, body_of

    def get(self, timeout: float) -> object:
        if (taken := self._consumer.take(self._read, timeout)) is None:
            raise Empty
        return SimpleNamespace(message=taken)

    def post_process_message(self, done: dramatiq.MessageProxy) -> None:
        done.args[0].finish()

    def task_done(self) -> None:
        pass

    def _read(self, delivery: Delivery) -> dramatiq.MessageProxy | None:
        if (body := self._body_of(delivery)) is None:
            return None
        sent = message.read(body)
        arguments = (Handle(self._consumer, delivery, sent.args[0]),)
        return dramatiq.MessageProxy(
            dramatiq.Message(
                delivery.queue, sent.actor_name, arguments, {}, {}, sent.message_id, sent.message_timestamp
            )
        )


class _Broker(dramatiq.Broker):
    def __init__(self) -> None:
        super().__init__(middleware=[])  # the default ones would add 20 retries and a limit of 10 minutes
        self._runner = dramatiq.Actor(
            Handle.run, broker=self, actor_name="unijob", queue_name="unijob", priority=0, options={}
        )

    def declare_queue(self, queue_name: str) -> None:
        pass

    def get_actor(self, actor_name: str) -> dramatiq.Actor[Any, Any]:
        """Messages carry the job's real name, and the core decides what becomes of an unknown one."""
        return self._runner
