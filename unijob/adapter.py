"""The seam between the core and a backend: every name that an adapter needs, and none that it doesn't."""

from unijob._config.registry import is_known as is_known_queue
from unijob._config.registry import job_names, known_queues
from unijob._local.inline import InlineAdapter
from unijob._moving.adoption import convert, deliver_native
from unijob._run.deadline import CLEAN_UP_TIME
from unijob._run.delivery import JobFailed, NotSettled, deliver, report_death
from unijob._run.rules import MAX_CRASHES
from unijob._seam.base import Adapter, Counts, Verdict
from unijob._seam.capabilities import Capabilities, TimeoutLevel
from unijob._seam.url import BackendURL
from unijob._seam.waiting import Choose, Move, Native, Waiting
from unijob._send.routing import send_again
from unijob._wire.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, JOB_ID, PRIORITIES, Envelope
from unijob._wire.parked import Failure, Parked
from unijob._worker.app import load_application
from unijob._worker.worker import Worker

__all__ = [
    "CLEAN_UP_TIME",
    "DEFAULT_PRIORITY",
    "DEFAULT_QUEUE",
    "JOB_ID",
    "MAX_CRASHES",
    "PRIORITIES",
    "Adapter",
    "BackendURL",
    "Capabilities",
    "Choose",
    "Counts",
    "Envelope",
    "Failure",
    "InlineAdapter",
    "JobFailed",
    "Move",
    "Native",
    "NotSettled",
    "Parked",
    "TimeoutLevel",
    "Verdict",
    "Waiting",
    "Worker",
    "convert",
    "deliver",
    "deliver_native",
    "is_known_queue",
    "job_names",
    "known_queues",
    "load_application",
    "report_death",
    "send_again",
]
