"""Write a background job once; run it on Celery, RQ, Dramatiq or Huey with the same meaning."""

from unijob._config.settings import configure
from unijob._decorator import Job, job
from unijob._enqueue.bulk import enqueue_all
from unijob._enqueue.prepared import Prepared
from unijob._execute.log_fields import LogFields
from unijob._execute.steps import Step, astep, step
from unijob._features.limits.middleware import Limits
from unijob._features.ping import Ping
from unijob._features.relay import Relay
from unijob._features.results.middleware import Results
from unijob._features.results.reading import AsyncResult, Result, aresult, result
from unijob._features.schedules.declaring import schedule
from unijob._features.schedules.scheduler import Schedules
from unijob._hooks.context import carry
from unijob._hooks.events import Event, subscribe, unsubscribe
from unijob._hooks.hooks import after_enqueue, around_perform, before_enqueue, on_failure
from unijob._job.limit import Limit
from unijob._job.retry import Retry
from unijob._job.run import Later, Run, current
from unijob._middleware import installed
from unijob._serialization.envelope import Envelope
from unijob._serialization.registered import register_type
from unijob.errors import (
    ConfigurationError,
    EnqueueError,
    InvalidArguments,
    InvalidOption,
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

installed().extend([Limits(), Results(), Schedules(), Relay(), Ping()])

__all__ = [
    "AsyncResult",
    "ConfigurationError",
    "EnqueueError",
    "Envelope",
    "Event",
    "InvalidArguments",
    "InvalidOption",
    "Job",
    "JobTimeout",
    "Later",
    "Limit",
    "LogFields",
    "MissingContext",
    "Prepared",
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
    "after_enqueue",
    "aresult",
    "around_perform",
    "astep",
    "before_enqueue",
    "carry",
    "configure",
    "current",
    "enqueue_all",
    "job",
    "on_failure",
    "register_type",
    "result",
    "schedule",
    "step",
    "subscribe",
    "unsubscribe",
]
