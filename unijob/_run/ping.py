"""The job that `unijob check --live` sends. Every worker knows it, and answers in the failed set."""

from datetime import timedelta

from msgspec import Raw

from unijob import _clock
from unijob._run.outcome import Outcome
from unijob._wire.envelope import VERSION, Envelope, new_id
from unijob._wire.parked import Failure

NAME = "unijob.ping"


def ask(queue: str, priority: int, wait: timedelta, patience: timedelta) -> Envelope:
    now = _clock.now()
    return Envelope(
        v=VERSION,
        id=new_id(),
        job=NAME,
        queue=queue,
        priority=priority,
        enqueued_at=now,
        run_at=now + wait if wait else None,
        timeout=patience,
        arguments=Raw(b"[[],{}]"),
    )


def answer(envelope: Envelope) -> Outcome:
    if envelope.timeout and _clock.now() > envelope.enqueued_at + envelope.timeout:
        return Outcome("succeeded", envelope)  # nobody is listening any more
    return Outcome("parked", envelope, Failure("Answer", "a worker answered `unijob check --live`; discard this"))
