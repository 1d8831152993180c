"""Telling a crashed run from one that goes on, when RabbitMQ delivers a message again.

RabbitMQ says only that a message is redelivered. It does so after a kill, but also after a dropped connection, and
for a healthy job that outlasts the consumer timeout. Run at once, the first kind could loop for ever, and the others
would run twice.

So a redelivered job is sent on as a suspect, with a count and a short wait. Meanwhile a worker that lost its channel
but still has the run says so with a marker: an exclusive queue while the run goes on, which a kill takes with it, and
an expiring one once it has ended. A suspect runs only if it finds neither.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import amqp

from unijob._leases import digest
from unijob._timings import timings
from unijob.adapter import Answer, Envelope, Reservation
from unijob.errors import BrokerError, UnreadableMessage
from unijob_engine.consumer import Delivery
from unijob_engine.rabbitmq.connection import Connection
from unijob_engine.rabbitmq.engine import RabbitMQEngine
from unijob_engine.rabbitmq.topology import sizes

log = logging.getLogger("unijob")

_CRASHES = "unijob-crashes"
_MARK_EVERY = 0.5
_ENDED_KEPT_MS = 24 * 3600 * 1000


@dataclass(eq=False)
class _TrackedRun:
    payload: str = field(repr=False)
    orphaned: bool = False
    """Whether its channel is gone, so that RabbitMQ will deliver its message again."""
    ended: bool = False
    settled: bool = False
    """Whether its outcome is stored."""


class Redeliveries:
    """Between `start` and `stop`, a thread keeps the markers."""

    def __init__(self, engine: RabbitMQEngine) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._runs: set[_TrackedRun] = set()
        self._closed = False
        self._thread = threading.Thread(target=self._keep_markers, name="unijob-markers", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def execute(
        self, reservation: Reservation, delivery: Delivery, payload: str, in_touch: Callable[[Delivery], bool]
    ) -> Answer:
        """`in_touch` tells whether the message's channel is still open."""
        run = _TrackedRun(payload)
        with self._lock:
            if not in_touch(delivery):
                return Answer()  # RabbitMQ has it back
            self._runs.add(run)
        try:
            return self._execute(reservation, delivery, run)
        finally:
            with self._lock:
                run.ended = True
                if run.orphaned:
                    self._changed.notify_all()
                else:
                    self._runs.remove(run)

    def lost_touch(self) -> None:
        """The consumer's channel is gone, and every message that it held will be delivered again."""
        with self._lock:
            for run in self._runs:
                run.orphaned = True
            self._changed.notify_all()

    def _execute(self, reservation: Reservation, delivery: Delivery, run: _TrackedRun) -> Answer:
        message = delivery.token
        crashes = message.header(_CRASHES)
        if not isinstance(crashes, int):
            crashes = 0
        if message.redelivered and self._send_to_front(run.payload, timings.redelivery, crashes + 1):
            return Answer()
        if crashes:
            marker = self._look_up(run)
            if marker == "running":
                self._send_to_front(run.payload, timings.redelivery, crashes)
            if marker:
                return Answer()
        answer = reservation.execute(run.payload, delivery.queue, crashes=crashes)
        run.settled = not answer.unsettled
        # Rejected, it would come back as redelivered, and a clean stop would count as a crash.
        if answer.unsettled and not run.orphaned and self._send_to_front(run.payload, 0, crashes):
            return Answer()
        return answer

    def _send_to_front(self, payload: str, wait: float, crashes: int) -> bool:
        """Returns False, and sends nothing, if the payload is no envelope."""
        try:
            envelope = Envelope.loads(payload)
        except UnreadableMessage:
            return False
        self._engine.send_to_front(envelope, wait, {_CRASHES: crashes})
        return True

    def _markers(self, run: _TrackedRun) -> list[str]:
        return [self._engine.topology.marker(kind, digest(run.payload.encode())) for kind in ("running", "ended")]

    def _look_up(self, run: _TrackedRun) -> str | None:
        """Which marker the run has, if any. They are looked up in this order, since
        a run is marked as ended before it is unmarked as running.
        """
        running, ended = self._markers(run)
        with self._engine.pool.acquire() as connection, connection.side_channel() as channel:
            with suppress(amqp.exceptions.NotFound):
                with suppress(amqp.exceptions.ResourceLocked):
                    channel.queue_declare(running, passive=True)
                return "running"
            if sizes(connection, [ended])[ended] is None:
                return None
            channel.queue_delete(ended)
            return "ended"

    def _keep_markers(self) -> None:
        while self._orphans(wait=True):
            try:
                with self._engine.pool.acquire() as connection:  # held throughout, since the markers go with it
                    while orphans := self._orphans(wait=False):
                        for run in orphans:
                            self._mark(connection, run)
                        self._pause()
            except BrokerError as error:
                log.warning("%s", error)
                if self._closed:
                    return
                self._pause()

    def _mark(self, connection: Connection, run: _TrackedRun) -> None:
        running, ended = self._markers(run)
        with connection.side_channel() as channel, suppress(amqp.exceptions.ResourceLocked):
            if not run.ended:
                channel.queue_declare(running, exclusive=True)
                return
            if run.settled:
                arguments = {"x-queue-type": "classic", "x-expires": _ENDED_KEPT_MS}
                channel.queue_declare(ended, durable=True, auto_delete=False, arguments=arguments)
            with self._lock:
                self._runs.remove(run)
            channel.queue_delete(running)

    def _orphans(self, *, wait: bool) -> list[_TrackedRun]:
        with self._lock:
            if wait:
                self._changed.wait_for(lambda: self._closed or any(run.orphaned for run in self._runs))
            return [run for run in self._runs if run.orphaned]

    def _pause(self) -> None:
        with self._lock:
            self._changed.wait(_MARK_EVERY)
