"""What a worker and its job processes tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._worker.app import App

# A job process sends these around the part of a run that its timeout covers. The seconds until the kill follow TIMED.
TIMED, UNTIMED = b"timed ", b"untimed"
TIMED_OUT = b"out of time"
"""The process is raising `JobTimeout` in the run. If it never says so, another job may be what holds the process up."""


@dataclass(frozen=True)
class Start:
    """What a job process needs in order to start.

    It is sent over a socket, since arguments and the environment would show the URL's password to other programs.
    """

    app: App
    path: list[str]
    verbose: bool
    threads: int = 1
    metrics_folder: str | None = None
    """Where the application's Prometheus metrics are kept, if the worker serves them."""
    files: str = ""
    """How the names of one process's files start."""

    def last_answer(self, slot: int) -> Path:
        """The file for the outcome of a job that has closed its process's descriptors."""
        return Path(f"{self.files}-{slot}")

    def cancel_file(self, id: str) -> Path:
        """It tells which job a signal is for, so that a late or a stray one cancels no other."""
        return Path(f"{self.files}-{id}.cancel")


def encode_outcome(outcome: Outcome) -> bytes:
    # A job that has succeeded goes nowhere, so the worker's own copy of its envelope will do.
    changed = None if outcome.kind == "succeeded" else outcome.envelope.dumps()
    return msgspec.json.encode(
        (outcome.kind, changed, outcome.error, outcome.result, outcome.never_began, outcome.host_knows)
    )


def is_outcome(message: bytes) -> bool:
    """An outcome is a JSON array, and the messages that may come before it are words."""
    return message.startswith(b"[")


def decode_outcome(data: bytes, delivered: Envelope) -> Outcome:
    kind, changed, error, result, never_began, host_knows = _decode(data)
    envelope = Envelope.loads(changed) if changed else delivered
    return Outcome(kind, envelope, error, result=result, never_began=never_began, host_knows=host_knows)


_decode = msgspec.json.Decoder(tuple[Any, str | None, Failure | None, str | Failure | None, bool, bool]).decode
