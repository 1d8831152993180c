"""The signals that Celery's worker sends as it starts and stops, in which an application sets itself up."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from celery import Celery, signals
from celery.app import trace
from celery.concurrency.solo import TaskPool
from celery.result import denied_join_result
from celery.utils.nodenames import default_nodename


@dataclass(frozen=True)
class _Worker:
    """It stands in for Celery's worker as the sender of its signals."""

    app: Celery
    hostname: str
    pool_cls: type = TaskPool
    concurrency: int = 1


class Lifecycle:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._initialized = False
        self._on_celery = False
        signals.worker_init.connect(self._note_a_real_worker)
        signals.worker_process_init.connect(self._note_a_real_worker)

    @contextmanager
    def around_worker(self) -> Iterator[None]:
        if self._on_celery:
            yield
            return
        worker = self._initialize()
        signals.worker_ready.send(sender=worker)
        try:
            yield
        finally:
            signals.worker_shutting_down.send(sender=worker.hostname, sig="SIGTERM", how="Warm", exitcode=0)
            signals.worker_shutdown.send(sender=worker)

    @contextmanager
    def around_tasks(self) -> Iterator[None]:
        if self._on_celery:
            yield
            return
        self._initialize()
        self._app.loader.init_worker_process()
        signals.worker_process_init.send(sender=None, bridged=True)
        try:
            with denied_join_result():  # a task that waits for another could block every slot
                yield
        finally:
            signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=0)

    def _initialize(self) -> _Worker:
        """Celery's processes are forks, and inherit what these signals set up. One that is spawned sends them again."""
        app, hostname = self._app, default_nodename(None)
        worker = _Worker(app, hostname)
        if self._initialized:
            return worker
        self._initialized = True
        trace.setup_worker_optimizations(app, hostname)
        signals.celeryd_init.send(sender=hostname, instance=worker, conf=app.conf, options={})
        app.loader.init_worker()
        signals.worker_init.send(sender=worker, bridged=True)
        self._set_up_logging()
        signals.celeryd_after_setup.send(sender=hostname, instance=worker, conf=app.conf)
        return worker

    def _set_up_logging(self) -> None:
        """The root logger stays as the worker has it, unless the application takes it over."""
        conf = self._app.conf
        details = {"loglevel": logging.INFO, "logfile": None, "colorize": False}
        if signals.setup_logging.send(sender=None, format=conf.worker_log_format, **details):
            return
        tracers = logging.getLogger("celery.app.trace")
        is_configured = tracers.level or logging.getLogger("celery").level
        if not is_configured and not logging.getLogger("unijob").isEnabledFor(logging.DEBUG):
            tracers.setLevel(logging.WARNING)  # as on Celery's worker; below that, it logs each task's value
        signals.after_setup_logger.send(None, logger=logging.getLogger(), format=conf.worker_log_format, **details)
        task_logger = logging.getLogger("celery.task")
        signals.after_setup_task_logger.send(None, logger=task_logger, format=conf.worker_task_log_format, **details)

    def _note_a_real_worker(self, *, bridged: bool = False, **details: object) -> None:
        """The backend is another Celery app, whose worker sends all of these signals itself."""
        if not bridged:
            self._on_celery = True
