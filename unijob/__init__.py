"""Write a background job once; run it on Celery, RQ, Dramatiq or Huey with the same meaning."""

from unijob._config.retry import Retry
from unijob._config.settings import configure
from unijob._declare.job import Job, job
from unijob._run.current import Later, Run, current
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
    RecordNotFound,
    SerializationError,
    StepError,
    UnijobError,
    UnsupportedOption,
)

__all__ = [
    "ConfigurationError",
    "EnqueueError",
    "Envelope",
    "InvalidArguments",
    "InvalidOption",
    "Job",
    "JobTimeout",
    "Later",
    "Prepared",
    "RecordNotFound",
    "Retry",
    "Run",
    "SerializationError",
    "Step",
    "StepError",
    "UnijobError",
    "UnsupportedOption",
    "astep",
    "configure",
    "current",
    "enqueue_all",
    "job",
    "register_type",
    "step",
]
