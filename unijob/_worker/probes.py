"""`unijob worker --http`: probes for an orchestrator, and metrics for Prometheus."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.protocols import busy
from unijob._hooks.events import Event, subscribe
from unijob._worker.health import Health
from unijob.errors import BrokerError, ConfigurationError

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_STALLED = 60.0  # with --burst, a turn may wait for the broker several times


@contextmanager
def serving_http(
    address: tuple[str, int], adapter: Adapter, queues: Sequence[str], slots: int, health: Health
) -> Iterator[None]:
    asking = threading.Lock()

    def why_not_live() -> str | None:
        return "Its main loop has stalled." if time.monotonic() - health.turned_at > _STALLED else None

    def why_not_ready() -> str | None:
        if health.phase != "working":
            return f"It is {health.phase}."
        if hindrance := health.hindrance:
            return hindrance
        try:
            with asking:
                if adapter.has("counts"):
                    busy(adapter, queues)
        except BrokerError:
            return "Its broker does not answer."
        return None

    class Handler(MetricsHandler):
        registry = _metrics(slots)
        timeout = 10

        def do_GET(self) -> None:
            if (path := urlsplit(self.path).path) == "/metrics":
                return super().do_GET()
            if not (probe := {"/live": why_not_live, "/ready": why_not_ready}.get(path)):
                return self._answer(404, "There are /live, /ready and /metrics.")
            return self._answer(503, reason) if (reason := probe()) else self._answer(200, "OK")

        def _answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            """A probe that has given up waiting is nothing to log."""

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise ConfigurationError(
            f"--http cannot listen on port {address[1]} ({error}). Give another address."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], name="unijob: http", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _metrics(slots: int) -> CollectorRegistry:
    registry, labels, running = CollectorRegistry(), ["job_name", "queue"], set[tuple[int, str]]()
    runs = Counter("unijob_runs", "Runs, by what became of the job.", [*labels, "outcome"], registry=registry)
    took = Histogram("unijob_run_duration_seconds", "How long runs took.", labels, registry=registry, buckets=_SECONDS)
    waited = Histogram("unijob_wait_seconds", "From due to started.", labels, registry=registry, buckets=_SECONDS)
    Gauge("unijob_worker_slots", "How many jobs it can run at once.", registry=registry).set(slots)
    Gauge("unijob_worker_busy_slots", "How many it runs.", registry=registry).set_function(running.__len__)

    @subscribe
    def observe(event: Event) -> None:
        envelope = event.envelope
        run = threading.get_ident(), envelope.id
        if event.name == "started":
            running.add(run)
            waited.labels(envelope.job, envelope.queue).observe(
                max((_clock.now() - envelope.due_at).total_seconds(), 0)
            )
        elif event.duration is not None and event.name != "blocked":
            runs.labels(envelope.job, envelope.queue, event.name).inc()
            if run in running:
                running.remove(run)
                took.labels(envelope.job, envelope.queue).observe(event.duration)

    return registry
