"""Joining the life of a host's Celery worker: its start, its pool's children and its stop."""

import mmap
import threading
from contextlib import ExitStack
from typing import Any, Protocol, runtime_checkable

from celery import Celery, bootsteps, signals

from unijob.adapter import AttachedAdapter, Serving, end_job_process, start_background
from unijob.errors import ConfigurationError
from unijob_celery.host import our_name
from unijob_celery.spawning import include_the_apps_modules, running_app
from unijob_celery.task import Tasks


@runtime_checkable
class _ShowingStopping(Protocol):
    def show_stopping(self) -> None:
        """Keep the worker in `unijob status` until its running jobs have ended."""


class HostsWorker:
    """It registers unijob's task and its handlers, which do nothing in a process that is not a worker."""

    def __init__(self, app: Celery, adapter: AttachedAdapter, *, adopt: bool) -> None:
        self._app = app
        self._adapter = adapter
        self.is_this_process = False
        self._stopping = mmap.mmap(-1, 1)  # one byte, which the pool's forked children share
        tasks = Tasks(app, adapter, self._is_stopping)

        # Celery holds a handler only weakly by default, and nothing else need hold this object.
        for signal in (signals.worker_init, signals.worker_process_init):
            signal.connect(lambda sender, **details: self._note_worker(sender, running=True), weak=False)
        signals.worker_shutdown.connect(lambda sender, **details: self._note_worker(sender, running=False), weak=False)
        signals.worker_shutting_down.connect(lambda **details: self._begin_to_stop(), weak=False)
        signals.worker_init.connect(lambda **details: include_the_apps_modules(app), weak=False)
        signals.worker_process_shutdown.connect(lambda **details: end_job_process(), weak=False)
        if adopt:  # both come after the worker has imported its modules
            signals.worker_init.connect(tasks.adopt, weak=False)
            signals.worker_process_init.connect(tasks.adopt, weak=False)
        # Django's set-up may have attached already. Of two steps with one name, Celery would start either.
        steps = app.steps["worker"]
        steps -= {step for step in steps if getattr(step, "__module__", None) == __name__}
        steps.add(_background_step(app, adapter))

    def _note_worker(self, sender: Any, *, running: bool) -> None:
        """These signals are sent for every app in the process. A spawned child runs a copy of ours."""
        in_a_spawned_child = running_app(self._app) is not self._app
        if in_a_spawned_child or getattr(sender, "app", None) is self._app:
            self.is_this_process = running

    def _is_stopping(self) -> bool:
        return self._stopping[0] == 1

    def _begin_to_stop(self) -> None:
        self._stopping[0] = 1
        try:
            behind = self._adapter.behind
        except ConfigurationError:  # its transport is refused, and it has run only the host's tasks
            return
        if isinstance(behind, _ShowingStopping):
            threading.Thread(target=behind.show_stopping, daemon=True).start()  # since this is a signal handler


def _background_step(app: Celery, adapter: AttachedAdapter) -> type:
    """Make the step that runs unijob's threads in the worker's main process. Celery takes a step as a class."""

    class Background(bootsteps.StartStopStep):
        requires = ("celery.worker.components:Pool",)  # no thread of ours runs while the pool first forks
        background: ExitStack | None = None

        def start(self, controller: Any) -> None:
            queues = [our_name(app, name) for name in app.amqp.queues.consume_from]
            is_solo = controller.pool_cls.__module__.endswith(".solo")  # that pool ignores its concurrency
            slots = 1 if is_solo else controller.concurrency
            self.background = start_background(adapter, Serving(queues, slots))

        def stop(self, controller: Any) -> None:
            if self.background:
                self.background.close()

    return Background
