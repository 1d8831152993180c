"""The seam between the core and a backend: every name that an adapter needs, and none that it doesn't."""

from unijob._adapter.base import Adapter, Counts, Verdict
from unijob._adapter.capabilities import Capabilities, TimeoutLevel
from unijob._adapter.url import BackendURL
from unijob._adapter.waiting import Choose, Move, Native, Waiting
from unijob._config.registry import is_known as is_known_queue
from unijob._config.registry import job_names, known_queues
from unijob._enqueue.routing import send_again
from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.execute import JobFailed, NotSettled, deliver, report_death
from unijob._execute.inline import InlineAdapter
from unijob._execute.native import convert, deliver_native
from unijob._execute.rules import MAX_CRASHES
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, JOB_ID, PRIORITIES, Envelope
from unijob._serialization.parked import Failure, Parked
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
