"""The worker's own metrics for Prometheus: its runs and its slots."""

import threading
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from unijob import _clock
from unijob._config.registry import Declaration, users_jobs
from unijob._hooks.events import Event, subscribe

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_OUTCOMES = ("succeeded", "retried", "postponed", "interrupted", "discarded", "cancelled", "parked")
_QUEUES_GUESSED = 20  # a job that computes its queue gets series for each served one, unless those are more


class RunMetrics:
    """It counts the events of this process from the moment it is made."""

    def __init__(self, queues: Sequence[str], slots: int) -> None:
        registry = self.registry = CollectorRegistry()
        labels = ["job_name", "queue"]
        self._runs = Counter("unijob_runs", "Runs, by what became of the job.", [*labels, "outcome"], registry=registry)
        self._durations = Histogram(
            "unijob_run_duration_seconds", "How long runs took.", labels, registry=registry, buckets=_BUCKETS
        )
        self._waits = Histogram(
            "unijob_wait_seconds", "From due to started.", labels, registry=registry, buckets=_BUCKETS
        )
        self._running: set[tuple[int, str]] = set()
        self._counted: set[tuple[str, str]] = set()
        Gauge("unijob_worker_slots", "How many jobs it can run at once.", registry=registry).set(slots)
        busy_slots = Gauge("unijob_worker_busy_slots", "How many it runs.", registry=registry)
        busy_slots.set_function(lambda: len(self._running))
        for job in users_jobs():
            for queue in _queues_of(job, queues):
                self._start_at_zero(job.name, queue)
        subscribe(self._observe)

    def _start_at_zero(self, job: str, queue: str) -> None:
        """Prometheus sees no increase in a counter that first appears at 1, so an alert would miss that failure."""
        if (job, queue) not in self._counted:
            self._counted.add((job, queue))
            for outcome in _OUTCOMES:
                self._runs.labels(job, queue, outcome)

    def _observe(self, event: Event) -> None:
        envelope = event.envelope
        run = threading.get_ident(), envelope.id
        if event.name == "started":
            self._running.add(run)
            self._start_at_zero(envelope.job, envelope.queue)
            waited = (_clock.now() - envelope.due_at).total_seconds()
            self._waits.labels(envelope.job, envelope.queue).observe(max(waited, 0))
        elif event.duration is not None and event.name != "blocked":
            self._runs.labels(envelope.job, envelope.queue, event.name).inc()
            if run in self._running:
                self._running.remove(run)
                self._durations.labels(envelope.job, envelope.queue).observe(event.duration)


def _queues_of(job: Declaration, served: Sequence[str]) -> Sequence[str]:
    """The served queues that the job is likely to come from."""
    if callable(job.options.queue) and len(served) <= _QUEUES_GUESSED:
        return served
    return [queue for queue in job.options.named_queues() if queue in served]
