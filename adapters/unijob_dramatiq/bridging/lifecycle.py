"""What Dramatiq's worker tells the middleware as it starts and stops. Time limits and async actors depend on it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dramatiq import Broker, Worker
from dramatiq.middleware import AsyncIO, ShutdownNotifications

from unijob_dramatiq.middleware import JobsMiddleware

log = logging.getLogger("unijob")

_LOOK_FOR_A_STOP = 0.1


class Lifecycle:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._worker: Worker | None = None
        """It is never started, and only stands in the middleware's arguments."""
        self._lock = threading.Lock()
        self._in_thread = threading.local()
        self._has_notified = False

    @contextmanager
    def around_tasks(self) -> Iterator[None]:
        self._boot()
        try:
            yield
        finally:
            self._emit("before_worker_shutdown", self._worker)
            self._emit("before_worker_thread_shutdown", threading.current_thread())
            self._emit("after_worker_shutdown", self._worker)

    def boot_this_thread(self) -> None:
        """It also boots a process that is no worker, such as a test's, where an async actor needs its loop too."""
        if not hasattr(self._in_thread, "booted"):
            self._in_thread.booted = True
            self._boot()
            self._emit("after_worker_thread_boot", threading.current_thread())

    def is_notified(self, message: Any) -> bool:
        """Whether the message has `notify_shutdown`."""
        actor = self._broker.actors.get(message.actor_name)
        if actor is None:
            return False
        for middleware in self._broker.middleware:
            if isinstance(middleware, ShutdownNotifications) and middleware.should_notify(actor, message):
                return True
        return False

    @contextmanager
    def notifying(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        """Have Dramatiq raise `Shutdown` in its actors, if the worker begins to stop meanwhile."""
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_LOOK_FOR_A_STOP):
                if is_stopping():
                    self._notify()
                    return

        threading.Thread(target=watch, name="unijob-shutdown", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _notify(self) -> None:
        """One call reaches every thread, and a second would hit their clean-up."""
        with self._lock:
            if not self._has_notified:
                self._has_notified = True
                for middleware in self._broker.middleware:
                    if isinstance(middleware, ShutdownNotifications):
                        self._call(middleware, "before_worker_shutdown", self._worker)

    def _boot(self) -> None:
        with self._lock:
            if self._worker is None:
                self._worker = Worker(self._broker, worker_threads=1)
                self._emit("after_process_boot")
                self._emit("before_worker_boot", self._worker)
                self._emit("after_worker_boot", self._worker)

    def _emit(self, hook: str, *arguments: object) -> None:
        """The attached adapter's middleware is left out, since this is not Dramatiq's own worker."""
        ordered = [each for each in self._broker.middleware if not isinstance(each, JobsMiddleware)]
        if hook.startswith("after_"):
            ordered.reverse()
        for middleware in ordered:
            if isinstance(middleware, AsyncIO) and hook == "before_worker_boot":
                # A thread is a daemon if its maker is. Otherwise the loop would keep the process from exiting.
                maker = threading.Thread(target=self._call, args=[middleware, hook, *arguments], daemon=True)
                maker.start()
                maker.join()
            else:
                self._call(middleware, hook, *arguments)

    def _call(self, middleware: object, hook: str, *arguments: object) -> None:
        try:
            getattr(middleware, hook)(self._broker, *arguments)
        except Exception:  # Dramatiq's worker goes on too
            log.exception("Dramatiq's %s failed in %s.", type(middleware).__name__, hook)
