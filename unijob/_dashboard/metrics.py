"""The queues' counts and latency for Prometheus. They need no worker, and what is unknown is left out."""

from flask import Blueprint, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from unijob._admin.status import queues_of
from unijob._dashboard.choices import adapters
from unijob.errors import UnijobError

routes = Blueprint("metrics", __name__)


@routes.get("/metrics")
def metrics() -> Response:
    registry, labels = CollectorRegistry(), ["backend", "queue"]
    jobs = Gauge("unijob_jobs", "Jobs by state.", [*labels, "state"], registry=registry)
    latency = Gauge("unijob_queue_latency_seconds", "Since the oldest ready job fell due.", labels, registry=registry)
    paused = Gauge("unijob_queue_paused", "Whether the queue is paused.", labels, registry=registry)
    up = Gauge("unijob_backend_up", "Whether the backend could be counted.", ["backend"], registry=registry)
    for backend, adapter in adapters().items():
        try:
            queues = queues_of(adapter)
        except UnijobError:
            up.labels(backend).set(0)
            continue
        up.labels(backend).set(1)
        for queue, status in queues.items():
            for state in ("ready", "delayed", "running", "failed"):
                count = getattr(status, state)
                if count is not None:
                    jobs.labels(backend, queue, state).set(count)
            if status.latency is not None:
                latency.labels(backend, queue).set(status.latency)
            if status.paused is not None:
                paused.labels(backend, queue).set(status.paused)
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)
