"""`unijob worker --http`: the answers for an orchestrator's probes, and the metrics for Prometheus."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Inspecting, busy, implements
from unijob._worker.application_metrics import AllMetrics
from unijob._worker.health import Health
from unijob._worker.metrics import RunMetrics
from unijob.errors import BrokerError, ConfigurationError

_STALLED = 60.0  # with --burst, a turn may wait for the broker several times


@contextmanager
def serving_http(
    address: tuple[str, int], adapter: Adapter, queues: Sequence[str], slots: int, health: Health, metrics_folder: str
) -> Iterator[None]:
    asking_the_broker = threading.Lock()
    metrics = CollectorRegistry(auto_describe=False)
    metrics.register(AllMetrics(RunMetrics(queues, slots).registry, metrics_folder))

    def why_not_live() -> str | None:
        if time.monotonic() - health.turned_at > _STALLED:
            return "Its main loop has stalled."
        return None

    def why_not_ready() -> str | None:
        if health.phase != "working":
            return f"It is {health.phase}."
        if hindrance := health.hindrance:
            return hindrance
        if implements(adapter, Inspecting):
            try:
                with asking_the_broker:
                    busy(adapter, queues)
            except BrokerError:
                return "Its broker does not answer."
        return None

    checks = {"/live": why_not_live, "/ready": why_not_ready}

    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            if path == "/metrics":
                super().do_GET()
            elif path not in checks:
                self._answer(404, "There are /live, /ready and /metrics.")
            elif reason := checks[path]():
                self._answer(503, reason)
            else:
                self._answer(200, "OK")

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
