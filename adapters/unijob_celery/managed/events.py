"""Celery's events, from which Flower and `celery events` learn of a worker and its jobs.

They hold a job's name and its failure, and never its arguments. They go out in batches, as Celery's own worker sends
them, since one by one they would cost more than a short job.
"""

import itertools
import os
import platform
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import celery
import msgspec
from celery.events import get_exchange
from celery.utils.time import utcoffset
from kombu import Producer

from unijob._threads import Periodic
from unijob.adapter import Answer
from unijob.errors import BrokerError
from unijob_engine.consumer import Delivery
from unijob_engine.loop import MonitorReporter

_SEND_EVERY = 0.1
_HEARTBEAT_EVERY = 2.0
_EVENTS_AT_ONCE = 300
_EVENTS_KEPT = 30_000  # while the broker is slow to take them, the oldest are dropped
_FAREWELL = 1.0
_TRANSIENT = 1


class _ShownFields(msgspec.Struct):
    """The fields of an envelope that an event shows."""

    id: str
    job: str
    attempt: int = 1


_read_job = msgspec.json.Decoder(_ShownFields).decode


class EventReporter(MonitorReporter):
    def __init__(self, namespace: str, connect: Callable[[], Any]) -> None:
        """`connect` gives a new kombu connection to the broker."""
        self._connect = connect
        self._producer: Any = None
        self._hostname = f"{namespace}-{os.getpid()}@{socket.gethostname()}"
        self._running: dict[Delivery, tuple[str, float]] = {}
        """For each delivery, its job's id and when it started."""
        self._unsent: deque[dict[str, Any]] = deque(maxlen=_EVENTS_KEPT)
        self._clock = itertools.count(1)
        self._processed = 0
        self._next_heartbeat = 0.0
        self._leaving = False
        self._sending = Periodic("Sending Celery's events", self._send_or_disconnect, _SEND_EVERY)

    def __enter__(self) -> Self:
        self._sending.start(at_once=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._sending.stop(_FAREWELL)
        # In a thread too, so that a broker which does not answer cannot hold up the stop.
        self._leaving = True
        Periodic("Sending Celery's events", self._send_or_disconnect, _FAREWELL).start(at_once=True).stop(_FAREWELL)

    def started(self, delivery: Delivery, payload: str) -> None:
        try:
            job = _read_job(payload)
        except (ValueError, RecursionError):  # it is about to be parked as unreadable
            return
        now = time.time()
        self._running[delivery] = job.id, now
        self._unsent.append(
            {
                "type": "task-received",
                "timestamp": now,
                "uuid": job.id,
                "name": job.job,
                "args": "(...)",
                "kwargs": "{}",
                "retries": job.attempt - 1,
            }
        )
        self._unsent.append({"type": "task-started", "timestamp": now, "uuid": job.id})

    def ended(self, delivery: Delivery, answer: Answer) -> None:
        if delivery not in self._running:
            return
        id, started_at = self._running.pop(delivery)
        now = time.time()
        event: dict[str, Any]
        if answer.unsettled:
            event = {"type": "task-rejected", "requeue": True}
        elif answer.failure:
            error_name = answer.error_class.rpartition(".")[2] or "JobFailed"
            event = {
                "type": "task-failed" if answer.parked else "task-retried",
                "exception": f"{error_name}({answer.failure!a})",
                "traceback": answer.traceback.encode(errors="replace").decode(),
            }
        else:
            event = {"type": "task-succeeded", "result": "None", "runtime": now - started_at}
        event["timestamp"] = now
        event["uuid"] = id
        self._unsent.append(event)
        self._processed += 1

    def _send_or_disconnect(self) -> None:
        """Events that fail are dropped. The error is named only by its class, since its text may hold the URL."""
        try:
            self._send()
        except Exception as error:
            self._unsent.clear()
            self._disconnect()
            raise BrokerError(f"Its monitors miss some jobs meanwhile ({type(error).__name__}).") from None

    def _send(self) -> None:
        if self._producer is None:
            connection = self._connect()
            connection.ensure_connection(max_retries=0)
            self._producer = Producer(connection.default_channel, get_exchange(connection))
            self._send_worker_event("online")
        while self._unsent:
            count = min(len(self._unsent), _EVENTS_AT_ONCE)
            self._publish("task.multi", self._stamped([self._unsent.popleft() for _ in range(count)]))
        if self._leaving:
            self._send_worker_event("offline")
            self._producer.connection.release()
        elif time.monotonic() >= self._next_heartbeat:
            self._send_worker_event("heartbeat")

    def _send_worker_event(self, kind: str) -> None:
        event = {
            "type": f"worker-{kind}",
            "timestamp": time.time(),
            "freq": _HEARTBEAT_EVERY,
            "active": len(self._running),
            "processed": self._processed,
            "loadavg": [round(load, 2) for load in os.getloadavg()],
            "sw_ident": "py-celery",
            "sw_ver": celery.__version__,
            "sw_sys": platform.system(),
        }
        self._publish(f"worker.{kind}", self._stamped([event])[0])
        self._next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY

    def _stamped(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add the fields that every event has."""
        sender = {"hostname": self._hostname, "utcoffset": utcoffset(), "pid": os.getpid()}
        for event in events:
            event.update(sender)
            event["clock"] = next(self._clock)
        return events

    def _publish(self, routing_key: str, body: object) -> None:
        self._producer.publish(
            msgspec.json.encode(body),
            routing_key=routing_key,
            content_type="application/json",
            content_encoding="utf-8",
            headers={"hostname": self._hostname},
            delivery_mode=_TRANSIENT,
        )

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with suppress(Exception):
                producer.connection.collect()
