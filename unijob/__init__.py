"""Write a background job once; run it on Celery, RQ, Dramatiq or Huey with the same meaning."""

from unijob._around.context import carry
from unijob._around.events import Event, subscribe, unsubscribe
from unijob._around.hooks import after_enqueue, around_perform, before_enqueue, on_failure
from unijob._config.limit import Limit
from unijob._config.retry import Retry
from unijob._config.settings import configure
from unijob._declare.job import Job, job
from unijob._run.current import Later, Run, current
from unijob._run.log_fields import LogFields
from unijob._run.steps import Step, astep, step
from unijob._send.enqueue import enqueue_all
from unijob._send.prepared import Prepared
from unijob._wire.envelope import Envelope
from unijob._wire.registered import register_type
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
from unijob.store.result import AsyncResult, Result, aresult, result
from unijob.store.schedules import schedule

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
