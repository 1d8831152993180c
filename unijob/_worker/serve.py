"""The life of `unijob worker`: start, wait for a signal or an empty queue, stop."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing

from unijob._seam.base import Adapter
from unijob._worker.app import App
from unijob._worker.messages import Start
from unijob._worker.pool import Pool
from unijob._worker.worker import Worker
from unijob.errors import BrokerError

log = logging.getLogger("unijob")

_TICK = 0.1
# A message on its way from the broker to a thread shows up nowhere, so one look is not enough for --burst.
_QUIET = 0.6
# One stop request can arrive twice: from the terminal or systemd, and again from a wrapper that passes it on.
_ECHO = 0.2


def serve(app: App, adapter: Adapter, queues: Sequence[str], concurrency: int, *, burst: bool, verbose: bool) -> None:
    signals: list[float] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(time.monotonic()))
    stopping = threading.Event()
    with closing(Pool(Start(app, sys.path, verbose), concurrency, stopping)) as pool:
        pool.wait_until_ready()
        worker = Worker(adapter, pool.run, queues=queues, concurrency=concurrency, stopping=stopping, verbose=verbose)
        log.info("Worker ready on %s; queues: %s; concurrency: %d.", adapter.name, ", ".join(queues), concurrency)
        backend = _in_background(adapter, worker)
        drained = _Drained(adapter, worker)
        while not (backend.done() or signals or (burst and drained())):
            wait([backend], _TICK)
        stopping.set()
        if signals:
            log.info("Stopping once the running jobs finish. A second signal sends them back to their queues.")
        while not wait([backend], _TICK).done:
            if signals and signals[-1] - signals[0] > _ECHO:
                pool.abort()
        backend.result()
    for number in (signal.SIGINT, signal.SIGTERM):  # Python drops its handlers while it exits
        signal.signal(number, signal.SIG_IGN)


def _in_background(adapter: Adapter, worker: Worker) -> Future[None]:
    """Run the backend's worker off the main thread, which keeps the signals."""
    future: Future[None] = Future()

    def work() -> None:
        try:
            adapter.work(worker)
            if not worker.stopping.is_set():
                raise BrokerError(f"The worker for {adapter.name} stopped by itself; see its log above.")
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="unijob-backend", daemon=True).start()
    return future


class _Drained:
    """Tells when nothing has been due or running for a moment."""

    def __init__(self, adapter: Adapter, worker: Worker) -> None:
        self._adapter = adapter
        self._worker = worker
        self._last_busy = time.monotonic()

    def __call__(self) -> bool:
        try:
            if self._worker.idle_since() is None or self._adapter.busy(self._worker.queues):
                self._last_busy = time.monotonic()
        except BrokerError:  # the backend's worker logs it, and reconnects
            self._last_busy = time.monotonic()
        idle_since = self._worker.idle_since()
        return idle_since is not None and time.monotonic() - max(idle_since, self._last_busy) > _QUIET
