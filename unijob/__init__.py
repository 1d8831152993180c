"""Write a background job once; run it on Celery, RQ, Dramatiq or Huey with the same meaning."""

from unijob._admin.cancel import acancel, cancel
from unijob._admin.pause import pause, resume
from unijob._admin.supports import supports
from unijob._config.settings import configure
from unijob._decorator import Job, job
from unijob._enqueue.bulk import enqueue_all
from unijob._enqueue.prepared import Prepared
from unijob._execute.log_fields import LogFields
from unijob._execute.steps import Step, astep, step
from unijob._features.bridge.middleware import Bridged
from unijob._features.cancel.middleware import Cancel
from unijob._features.debounce.middleware import Debounces
from unijob._features.expiry import Expiry
from unijob._features.flows.building import Flow, chain, group
from unijob._features.flows.middleware import Flows
from unijob._features.heartbeats.middleware import Heartbeat
from unijob._features.limits.middleware import Limits
from unijob._features.pause.middleware import Pause
from unijob._features.ping import Ping
from unijob._features.rates.middleware import Rates
from unijob._features.relay import Relay
from unijob._features.results.middleware import Results
from unijob._features.results.reading import AsyncResult, Result, aresult, result
from unijob._features.schedules.declaring import schedule
from unijob._features.schedules.scheduler import Schedules
from unijob._features.sweeps import Sweeps
from unijob._hooks.context import carry
from unijob._hooks.events import Event, subscribe, unsubscribe
from unijob._hooks.hooks import after_enqueue, around_perform, around_worker, before_enqueue, on_failure
from unijob._job.debounce import Debounce
from unijob._job.limit import Limit
from unijob._job.rate import Rate
from unijob._job.retry import Retry
from unijob._job.run import Later, Run, current
from unijob._middleware import installed
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._serialization.previous import PREVIOUS
from unijob._serialization.registered import register_type
from unijob.errors import (
    ConfigurationError,
    EnqueueError,
    InvalidArguments,
    InvalidOption,
    JobCancelled,
    JobTimeout,
    MissingContext,
    RecordNotFound,
    SerializationError,
    Skip,
    StepError,
    StoreError,
    UnijobError,
    UnsupportedOption,
)

# Around a run, a job takes its limit's slot before its rate's start, so that it wastes no start while it is blocked.
installed().append(Bridged())  # a task's host is the last to hear of an outcome, which then stands
installed().extend([Heartbeat(), Pause(), Flows(), Cancel(), Expiry(), Debounces(), Limits(), Rates(), Results()])
installed().extend([Schedules(), Sweeps(), Relay(), Ping()])

__all__ = [
    "PREVIOUS",
    "AsyncResult",
    "ConfigurationError",
    "Debounce",
    "EnqueueError",
    "Envelope",
    "Event",
    "Failure",
    "Flow",
    "InvalidArguments",
    "InvalidOption",
    "Job",
    "JobCancelled",
    "JobTimeout",
    "Later",
    "Limit",
    "LogFields",
    "MissingContext",
    "Prepared",
    "Rate",
    "RecordNotFound",
    "Result",
    "Retry",
    "Run",
    "SerializationError",
    "Skip",
    "Step",
    "StepError",
    "StoreError",
    "UnijobError",
    "UnsupportedOption",
    "acancel",
    "after_enqueue",
    "aresult",
    "around_perform",
    "around_worker",
    "astep",
    "before_enqueue",
    "cancel",
    "carry",
    "chain",
    "configure",
    "current",
    "enqueue_all",
    "group",
    "job",
    "on_failure",
    "pause",
    "register_type",
    "result",
    "resume",
    "schedule",
    "step",
    "subscribe",
    "supports",
    "unsubscribe",
]
