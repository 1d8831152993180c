"""Celery's tasks, settings and worker in the bridge's terms."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from celery import Celery, signals
from celery.utils.time import rate

import unijob
from unijob.adapter import Adapter, Bridge, Failure, HostTask, Stop, TaskMessage, TaskResult, TaskRun
from unijob.errors import ConfigurationError
from unijob_celery import stored
from unijob_celery.adapter import CeleryAdapter
from unijob_celery.bridging import routes, running
from unijob_celery.bridging.lifecycle import Lifecycle
from unijob_celery.bridging.publishing import RPC_IS_REFUSED, describe, publish_natively, uses_rpc
from unijob_celery.host import hosts_queues, our_name, queue_name

_HARMLESS_ARGUMENTS = {"x-max-priority", "x-queue-type", "x-queue-mode"}
_QUEUE_LIMITS = ("message_ttl", "max_length", "max_length_bytes")


class CeleryBridge(Bridge):
    name = "celery"

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.application = f"The Celery app {app.main or '__main__'!r}"
        self._lifecycle = Lifecycle(app)

    def load(self) -> None:
        self.app.loader.import_default_modules()
        self.app.finalize()

    def task_names(self) -> Iterable[str]:
        return [name for name in self.app.tasks if not name.startswith(("celery.", "unijob."))]

    def task(self, name: str) -> HostTask | None:
        task = self.app.tasks.get(name)
        if task is None:
            return None
        return HostTask(
            name=name,
            function=task.run,
            queue=routes.queue_of_task(self.app, task),
            priority=routes.priority_of_task(self.app, task),
            timeout=task.time_limit or self.app.conf.task_time_limit,
            at_most_once=not (task.acks_late or getattr(task, "retry_on_worker_lost", False)),
            needs=_needs(self.app, task),
            changes=_changes(self.app, task),
        )

    def queues(self) -> Iterable[str]:
        names = [*hosts_queues(self.app), *routes.queues_of_beat(self.app)]
        return [our_name(self.app, name) for name in names if not routes.is_broadcast(self.app, name)]

    def is_own(self, adapter: Adapter) -> bool:
        return isinstance(adapter, CeleryAdapter) and adapter.app is self.app

    def describe(self, content: bytes, queue: str) -> TaskMessage:
        message = replace(stored.loads(content), queue=queue_name(self.app, queue))
        return describe(self.app, message, running.fields_of(self.app, message))

    def send_natively(self, content: bytes, *, revived: bool) -> None:
        message = stored.loads(content)
        publish_natively(self.app, stored.begun_anew(message) if revived else message)

    def arguments(self, content: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        request = running.request_for(self.app, stored.loads(content))
        return request.args, request.kwargs

    def run(self, content: bytes, run: TaskRun) -> TaskResult:
        message = stored.loads(content)
        return running.run(self.app, stored.begun_anew(message) if run.revived else message, run)

    def tell(self, content: bytes, stop: Stop, error: Failure | None) -> None:
        running.tell(self.app, stored.loads(content), stop, error)

    def why_no_retry(self, content: bytes) -> str | None:
        if running.is_in_a_chord(self.app, stored.loads(content)):
            return "its chord has counted it as failed, and would count it twice; send the whole chord again"
        return None

    def problems(self) -> list[str]:
        return [RPC_IS_REFUSED] if uses_rpc(self.app) else []

    def notes(self) -> list[str]:
        notes = []
        results = _server(self.app.conf.result_backend)
        broker = _server(self.app.conf.broker_url)
        if results and results == broker:
            notes.append(f"Celery's result backend is on the old broker's server, {results}. Keep that up, or move it.")
        if routes.has_router_functions(self.app):
            notes.append(
                "A function in task_routes may give queues that are not listed here. For a worker to serve those, "
                "name them in configure(queues=[...])."
            )
        with suppress(ConfigurationError):  # a store that is wrongly named is a problem of its own
            if not unijob.supports("store"):
                notes.append("Without a store, Celery's revoke, ping and active raise. Give configure(store=...).")
        return notes + _left_behind(self.app)

    def worker_defaults(self) -> dict[str, int]:
        conf = self.app.conf
        given = {
            "concurrency": int(conf.worker_concurrency or 0),
            "max_jobs": int(conf.worker_max_tasks_per_child or 0),
            "max_memory": int(conf.worker_max_memory_per_child or 0) * 1024,
        }
        return {flag: value for flag, value in given.items() if value}

    def around_worker(self) -> AbstractContextManager[object]:
        return self._lifecycle.around_worker()

    def around_tasks(self) -> AbstractContextManager[object]:
        return self._lifecycle.around_tasks()


def _needs(app: Celery, task: Any) -> dict[str, str]:
    per_second = 0 if app.conf.worker_disable_rate_limits else rate(task.rate_limit)
    if not per_second:
        return {}
    line = f'overrides={{"{task.name}": {{"rate": unijob.Rate(1, per={1 / per_second:g})}}}}'
    return {
        "rate": f"its rate_limit of {task.rate_limit} holds for each worker, and unijob's rate for all of them. "
        f"Give the rate that you mean; for one worker, it is {line}."
    }


def _changes(app: Celery, task: Any) -> list[str]:
    changes = []
    if task.acks_late and not task.reject_on_worker_lost:
        changes.append("If its process dies, it runs again, up to five times. Celery would have failed it.")
    if getattr(task, "retry_on_worker_lost", False):
        changes.append("If its process dies, it runs again at once, up to five times, and not by max_retries.")
    if task.acks_late and not getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout):
        changes.append("At its hard time limit it is failed and parked. Celery would have queued it again.")
    if task.priority is not None and not routes.has_priorities(app):
        changes.append("Its priority has no effect, as it had none on the broker that broker_url names.")
    if task.Strategy != "celery.worker.strategy:default":
        changes.append("Its Strategy is not used, since that is a part of Celery's worker.")
    return changes


def _left_behind(app: Celery) -> list[str]:
    """Say what the application asks of Celery's worker or of RabbitMQ, beyond running its tasks."""
    notes = []
    if app.conf.worker_send_task_events or app.conf.task_send_sent_event:
        notes.append("Flower sees bridged tasks only on a backend that is Celery too. Use `unijob dashboard`.")
    if app.conf.worker_max_tasks_per_child:
        notes.append(
            "worker_max_tasks_per_child is kept, but each new process loads the application, where Celery forked. "
            "If that is slow, give a larger --max-jobs, with --max-memory."
        )
    steps = sorted(getattr(step, "__name__", str(step)) for part in ("worker", "consumer") for step in app.steps[part])
    if steps:
        notes.append(f"Bootsteps are parts of Celery's worker, and do not run: {', '.join(steps)}.")
    if signals.heartbeat_sent.receivers:
        notes.append("The signal heartbeat_sent is not sent. For a liveness probe, use `unijob worker --http`.")
    for queue in app.amqp.queues.values():
        arguments = sorted(set(queue.queue_arguments or ()) - _HARMLESS_ARGUMENTS)
        arguments += [name for name in _QUEUE_LIMITS if getattr(queue, name, None)]
        if arguments:
            notes.append(f"The queue {queue.name!r} no longer has {', '.join(arguments)}: those were RabbitMQ's work.")
    return notes


def _server(url: object) -> str | None:
    """The host and port, without the password."""
    if not isinstance(url, str):
        return None
    parts = urlsplit(url.partition(";")[0])
    return parts.netloc.rpartition("@")[2] or None
