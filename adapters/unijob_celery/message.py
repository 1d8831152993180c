"""An envelope as a Celery task message (protocol 2)."""

from typing import Any

import msgspec
from celery import Celery, signals

from unijob.adapter import Envelope

TASK = "unijob.run"
PROPERTIES = {"content_type": "application/json", "content_encoding": "utf-8"}


def render(app: Celery, envelope: Envelope, queue: str) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    """The body, headers and properties. Celery's logs and events show the job's name, and no arguments."""
    headers, properties, body, _ = app.amqp.as_task_v2(
        envelope.id,
        TASK,
        (envelope.dumps(),),
        shadow=envelope.job,
        argsrepr="(...)",
        kwargsrepr="{}",
        retries=envelope.attempt - 1,
        ignore_result=True,
    )
    # Tracing libraries add their headers here.
    signals.before_task_publish.send(
        sender=TASK,
        body=body,
        exchange="",
        routing_key=queue,
        declare=[],
        headers=headers,
        properties=properties,
        retry_policy=None,
    )
    signals.after_task_publish.send(sender=TASK, body=body, headers=headers, exchange="", routing_key=queue)
    return msgspec.json.encode(body), headers, properties


class _Canvas(msgspec.Struct):
    """A message that asks Celery to start further tasks is not ours."""

    callbacks: None = None
    errbacks: None = None
    chain: None = None
    chord: None = None


_decode = msgspec.json.Decoder(tuple[tuple[str], dict[str, None], _Canvas]).decode


def require_ours(message: Any) -> None:
    """Raise unless the task can run a kombu message. Celery would log the others whole, and drop them."""
    _, kwargs, _ = _decode(message.body)
    headers = message.headers
    plain = not (kwargs or headers.get("eta") or headers.get("expires"))
    if not (plain and headers["task"] == TASK and headers["id"] and message.content_type == "application/json"):
        raise ValueError("not a unijob task")
