"""A host's Celery on Amazon SQS: its names and sizes, its passing faults, and the risks of its queues."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from botocore.exceptions import ClientError  # type: ignore[import-untyped]
from celery import Celery
from kombu import serialization
from kombu.utils import json

from unijob.adapter import Capabilities, Envelope, sealed
from unijob.errors import BrokerError, SendRefused, SerializationError
from unijob_celery import message
from unijob_celery.compat import sqs_name
from unijob_celery.host import queue_name
from unijob_celery.host_on_any import HostOnAnyBroker
from unijob_engine.timeouts import ANSWER_TIMEOUT, CONNECT_TIMEOUT

T = TypeVar("T")

_LONGEST_NAME = 80
_LONGEST_RETENTION = 14 * 24 * 3600

_LARGEST_MESSAGE = 1024 * 1024
_USUAL_MESSAGE = 256 * 1024
"""The size that SQS allowed until 2025, which older queues may still have as their limit."""
_KOMBUS_FIELDS = 400  # what kombu puts around the body, the headers and our properties
_ROOM_FOR_RETRIES = 512  # a job's later messages also hold its counts and times
_READ_LIMITS_EVERY = 300.0

# botocore's own retries would also repeat a request that has timed out, and a send has to fail within 10 s.
_CLIENT_CONFIG = {
    "connect_timeout": CONNECT_TIMEOUT,
    "read_timeout": ANSWER_TIMEOUT,
    "retries": {"total_max_attempts": 1},
}
_WAITS_BETWEEN_TRIES = (0.05, 0.2, 0.4, 0.8)
_LAST_TRY_WITHIN = 2.0

_NO_SUCH_QUEUE = ("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist")
_NEVER_TAKEN = ("InvalidParameterValue", "InvalidMessageContents")


class HostOnSQS(HostOnAnyBroker):
    def __init__(self, app: Celery, connection: Any) -> None:
        super().__init__(app, connection)
        self._predefined = self._options.get("predefined_queues") or {}
        self._size_limits: dict[str, tuple[float, int]] = {}
        """By queue: when its limit was read, and that limit."""

    def capabilities(self, queue: str) -> Capabilities:
        can = super().capabilities(queue)
        fix = self._fix_for_name(queue)
        if fix:
            return replace(can, queue=False, fixes={**can.fixes, "queue": fix})
        return can

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        """Refuse a job that is too large now, and not when its delay or its transaction ends."""
        size = self._size_of(sealed(envelope))
        limit = _LARGEST_MESSAGE
        # SQS itself answers for a job that is sent at once, so the usual one needs no further request.
        if size <= limit and (envelope.run_at or size > _USUAL_MESSAGE):
            limit = self._size_limit(envelope.queue)
        if size > limit:
            raise SerializationError(
                f"{envelope.job}: as kombu encodes it, its message would be about {size:,} bytes, and the SQS queue "
                f"{self._name(envelope.queue)} takes {limit:,}. Pass a key or a path instead of the data."
            )
        return accept(envelope)

    def publish(self, envelope: Envelope) -> None:
        if fix := self._fix_for_name(envelope.queue):  # the settings have changed while the job waited
            raise SendRefused(f"{self.name} has no queue for it. {fix}", refused=[envelope.id], for_good=True)
        # By this id, a FIFO queue drops the second copy if a try that seemed to fail did arrive.
        put = partial(self._put, envelope, MessageDeduplicationId=uuid.uuid4().hex)
        with self._translating():
            try:
                _patiently(put)
                return
            except ClientError as error:
                if _may_pass(error):
                    raise
                answer = error.response["Error"]
        raise SendRefused(
            self._url.scrub(f"{self.name} refused it ({answer.get('Code')}: {answer.get('Message')})."),
            refused=[envelope.id],
            for_good=answer.get("Code") in _NEVER_TAKEN,
        )

    def _brokers_risks(self, queues: Sequence[str]) -> list[str]:
        """kombu applies `visibility_timeout` only to the queues that it creates, so each queue is asked for its own."""
        risks = []
        for queue in queues:
            if self.capabilities(queue).queue:
                risks += _risks_of(self._name(queue), self._attributes(queue))
        return list(dict.fromkeys(risks))

    def _count_on_broker(self, queue: str) -> int:
        """kombu would create the queue in order to count it."""
        return int(self._attributes(queue).get("ApproximateNumberOfMessages", 0))

    def _own_options(self) -> dict[str, Any]:
        hosts_config = self._options.get("client-config") or {}
        return super()._own_options() | {"client-config": hosts_config | _CLIENT_CONFIG}

    def _name(self, queue: str) -> str:
        return sqs_name(self._options.get("queue_name_prefix", "") + queue_name(self._app, queue))

    def _fix_for_name(self, queue: str) -> str | None:
        name = self._name(queue)
        if self._predefined and name not in self._predefined:
            return f"Add {name!r} to predefined_queues."
        if len(name) > _LONGEST_NAME:
            return f"With its prefix, the name of a queue on SQS has at most {_LONGEST_NAME} characters."
        return None

    def _attributes(self, queue: str) -> dict[str, str]:
        """Ask SQS about a queue. One that does not exist has no attributes."""
        name = self._name(queue)

        def read() -> dict[str, str]:
            with self._connected() as connection:
                client = connection.default_channel.sqs(queue=name)
                try:
                    if name in self._predefined:
                        url = self._predefined[name]["url"]
                    else:
                        url = client.get_queue_url(QueueName=name)["QueueUrl"]
                    return dict(client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"])
                except ClientError as error:
                    if error.response["Error"].get("Code") in _NO_SUCH_QUEUE:
                        return {}
                    raise

        with self._translating():
            return _patiently(read)

    def _size_limit(self, queue: str) -> int:
        read_at, limit = self._size_limits.get(queue, (-math.inf, _LARGEST_MESSAGE))
        if time.monotonic() - read_at > _READ_LIMITS_EVERY:
            # The store or the outbox can take the job during an outage, and SQS may deny a producer this request.
            with suppress(BrokerError):
                limit = int(self._attributes(queue).get("MaximumMessageSize", _LARGEST_MESSAGE))
            self._size_limits[queue] = time.monotonic(), limit
        return limit

    def _size_of(self, envelope: Envelope) -> int:
        """kombu puts the body in base64, and then the whole message once more."""
        body, headers, properties = message.describe(envelope)
        _, _, data = serialization.dumps(body, self._app.conf.task_serializer)
        body_size = len(data.encode() if isinstance(data, str) else data) + _ROOM_FOR_RETRIES
        size = _in_base64(body_size) + len(json.dumps([headers, properties])) + _KOMBUS_FIELDS
        return _in_base64(size) if self._options.get("sqs_base64_encoding", True) else size


def _in_base64(size: int) -> int:
    return 4 * math.ceil(size / 3)


def _patiently(request: Callable[[], T]) -> T:
    """Make the request again after a fault that may pass, as Celery's own producer would."""
    last_try = time.monotonic() + _LAST_TRY_WITHIN
    for wait in _WAITS_BETWEEN_TRIES:
        try:
            return request()
        except Exception as error:
            # The next try is on a new connection, which creates a queue again that has been deleted.
            deleted = isinstance(error, ClientError) and error.response["Error"].get("Code") in _NO_SUCH_QUEUE
            if not (deleted or _may_pass(error)) or time.monotonic() + wait > last_try:
                raise
        time.sleep(wait)
    return request()


def _may_pass(error: Exception) -> bool:
    """Whether the fault is of the network or of the service, and not an answer about this request."""
    if not isinstance(error, ClientError):
        return True
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    return bool(status >= 500 or status == 429 or "Throttl" in str(error.response["Error"].get("Code")))


def _risks_of(name: str, attributes: dict[str, str]) -> list[str]:
    if not attributes:
        return [
            "A job that runs for longer than its queue's visibility timeout starts twice. Before a new queue is first "
            "used, set visibility_timeout, in broker_transport_options, just above your longest job."
        ]
    risks = [
        f"A job that runs for longer than the visibility timeout of the queue {name} "
        f"({attributes['VisibilityTimeout']} s) starts twice, and a killed worker's job comes back only after it. "
        "Set that queue's VisibilityTimeout, in SQS, just above your longest job."
    ]
    retention = int(attributes["MessageRetentionPeriod"])
    if retention < _LONGEST_RETENTION:
        risks.append(
            f"SQS deletes a job that has waited on the queue {name} for {retention} s. "
            f"Raise that queue's MessageRetentionPeriod, which can be up to {_LONGEST_RETENTION} s, or 14 days."
        )
    return risks
