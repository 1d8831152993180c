"""The seam between the core and a backend: every name that an adapter needs, and none that it doesn't."""

from unijob._adapter.attached import (
    AttachedAdapter,
    callers_name_for,
    dead_letters,
    surviving_sigterm,
    with_message_headers,
)
from unijob._adapter.base import Adapter
from unijob._adapter.bridge import Bridge, Ending, HostTask, Stop, TaskMessage, TaskResult, TaskRun
from unijob._adapter.capabilities import Capabilities, TimeoutLevel
from unijob._adapter.peeking import envelope_in
from unijob._adapter.protocols import (
    Browsing,
    Consuming,
    Counts,
    Destroying,
    FailedSet,
    FindingParked,
    Inspecting,
    ListingPrefixes,
    ListingQueues,
    Migrating,
    PagingParked,
    Promoting,
    TellingIfBusy,
    TellingIfDrained,
    Translating,
    Verdict,
    Vetting,
    implements,
    offset,
)
from unijob._adapter.tasks import Backoff, NativeSchedule, NativeTask
from unijob._adapter.url import BackendURL
from unijob._adapter.versions import require_version
from unijob._adapter.waiting import Choose, Move, Native, Waiting
from unijob._admin.bridged import Bridging
from unijob._attached.background import start_background
from unijob._attached.crashes import CrashCounter
from unijob._attached.holding import Holding
from unijob._attached.store_backed import StoreBackedAdapter
from unijob._config.for_adapters import queue_prefix, sealed
from unijob._config.registry import is_known as is_known_queue
from unijob._config.registry import job_names, known_queues
from unijob._enqueue.routing import send_again
from unijob._execute.answer import Answer, JobFailed, NotSettled, log_failure, reporting
from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.deliver import deliver, report_death
from unijob._execute.inline import InlineAdapter
from unijob._execute.job_process import leave as end_job_process
from unijob._execute.native import convert, deliver_native
from unijob._execute.rules import MAX_CRASHES
from unijob._middleware import Serving
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, JOB_ID, PRIORITIES, Envelope
from unijob._serialization.parked import Failure, Parked
from unijob._worker.app import load_application
from unijob._worker.worker import Reservation, Worker

__all__ = [
    "CLEAN_UP_TIME",
    "DEFAULT_PRIORITY",
    "DEFAULT_QUEUE",
    "JOB_ID",
    "MAX_CRASHES",
    "PRIORITIES",
    "Adapter",
    "Answer",
    "AttachedAdapter",
    "BackendURL",
    "Backoff",
    "Bridge",
    "Bridging",
    "Browsing",
    "Capabilities",
    "Choose",
    "Consuming",
    "Counts",
    "CrashCounter",
    "Destroying",
    "Ending",
    "Envelope",
    "FailedSet",
    "Failure",
    "FindingParked",
    "Holding",
    "HostTask",
    "InlineAdapter",
    "Inspecting",
    "JobFailed",
    "ListingPrefixes",
    "ListingQueues",
    "Migrating",
    "Move",
    "Native",
    "NativeSchedule",
    "NativeTask",
    "NotSettled",
    "PagingParked",
    "Parked",
    "Promoting",
    "Reservation",
    "Serving",
    "Stop",
    "StoreBackedAdapter",
    "TaskMessage",
    "TaskResult",
    "TaskRun",
    "TellingIfBusy",
    "TellingIfDrained",
    "TimeoutLevel",
    "Translating",
    "Verdict",
    "Vetting",
    "Waiting",
    "Worker",
    "callers_name_for",
    "convert",
    "dead_letters",
    "deliver",
    "deliver_native",
    "end_job_process",
    "envelope_in",
    "implements",
    "is_known_queue",
    "job_names",
    "known_queues",
    "load_application",
    "log_failure",
    "offset",
    "queue_prefix",
    "report_death",
    "reporting",
    "require_version",
    "sealed",
    "send_again",
    "start_background",
    "surviving_sigterm",
    "with_message_headers",
]
