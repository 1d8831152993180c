"""What a worker and its job processes tell each other."""

from dataclasses import dataclass
from typing import Any

import msgspec

from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._worker.app import App

# A job process sends these around the part of a run that its timeout covers.
TIMED, UNTIMED = b"timed", b"untimed"

CANCEL = ".cancel"
"""After the name of `last_answer`, that of the file with the id of the job to cancel."""


@dataclass(frozen=True)
class Start:
    """Sent over the pipe, since arguments and the environment would show the URL's password to other programs."""

    app: App
    path: list[str]
    verbose: bool
    last_answer: str = ""
    """The file for the outcome of a job that has closed its process's descriptors."""


def encode_outcome(outcome: Outcome) -> bytes:
    changed = None if outcome.kind == "succeeded" else outcome.envelope.dumps()
    return msgspec.json.encode((outcome.kind, changed, outcome.error, outcome.result))


def decode_outcome(data: bytes, delivered: Envelope) -> Outcome:
    kind, changed, error, result = _decode(data)
    return Outcome(kind, Envelope.loads(changed) if changed else delivered, error, result=result)


_decode = msgspec.json.Decoder(tuple[Any, str | None, Failure | None, str | Failure | None]).decode
