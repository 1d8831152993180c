"""The seam between the core and a backend: every name that an adapter needs, and none that it doesn't."""

from unijob._run.delivery import JobFailed, NotSettled, deliver
from unijob._seam.base import Adapter, Counts
from unijob._seam.capabilities import Capabilities, TimeoutLevel
from unijob._seam.url import BackendURL
from unijob._wire.envelope import PRIORITIES, Envelope
from unijob._wire.parked import Failure, Parked
from unijob._worker.worker import Worker

__all__ = [
    "PRIORITIES",
    "Adapter",
    "BackendURL",
    "Capabilities",
    "Counts",
    "Envelope",
    "Failure",
    "JobFailed",
    "NotSettled",
    "Parked",
    "TimeoutLevel",
    "Worker",
    "deliver",
]
