"""The jobs that stand for a host's tasks. Each has one argument, which is the host's message."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

from msgspec import Raw

from unijob._adapter.base import Adapter
from unijob._adapter.bridge import Bridge, HostTask, TaskMessage
from unijob._adapter.capabilities import Capabilities
from unijob._adapter.protocols import Consuming, implements, lacks
from unijob._config import registry
from unijob._config.registry import Declaration, Registry
from unijob._config.settings import Settings, settings
from unijob._enqueue.enqueue import enqueue
from unijob._enqueue.prepared import Prepared, prepare_encoded
from unijob._enqueue.routing import backend_for
from unijob._execute import job_process
from unijob._features.base import store_for
from unijob._features.bridge.content import as_arguments, content_of
from unijob._features.bridge.running import RunningTask, run_task
from unijob._features.schedules.declaring import HostSchedule, declare
from unijob._features.schedules.triggers import covering
from unijob._job import checks
from unijob._job.options import Options
from unijob._job.outcome import Outcome
from unijob._runtime import runtime
from unijob._serialization.arguments import ArgumentCodec
from unijob._serialization.envelope import ABSENT, DEFAULT_PRIORITY, JOB_ID, Envelope
from unijob._serialization.parked import Parked
from unijob.errors import BrokerError, ConfigurationError, UnsupportedOption

Arguments = tuple[Sequence[Any], dict[str, Any]]


def job_id(task_id: str) -> str:
    """The task's own id, wherever an envelope can have it."""
    return task_id if JOB_ID.match(task_id) else sha256(task_id.encode(errors="replace")).hexdigest()[:32]


class _MessageCodec(ArgumentCodec):
    """The job is called with the message. The functions of its overrides get the task's own arguments."""

    def __init__(self, bridge: Bridge, task: HostTask) -> None:
        super().__init__(task.name, task.function)
        self._bridge = bridge

    def decode(self, encoded: Raw) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._bridge.arguments(content_of(encoded))
        return list(args), kwargs

    def load(self, encoded: Raw) -> Callable[[], tuple[list[Any], dict[str, Any]]]:
        return lambda: ([self._bridge, content_of(encoded)], {})


class BridgedTask(Declaration):
    """It is made anew when the settings change, so what follows from those is worked out once."""

    def __init__(self, bridge: Bridge, task: HostTask, *, taken_over: bool = False) -> None:
        timeout = timedelta(seconds=task.timeout) if task.timeout else None
        declared = Options(queue=task.queue, priority=task.priority, timeout=timeout, after_commit=False)
        super().__init__(task.name, run_task, declared, f"the task {task.name}")
        self.codec = _MessageCodec(bridge, task)
        self.bridge: Bridge = bridge
        self.task = task
        self.taken_over = taken_over
        self.at_most_once = task.at_most_once and not taken_over
        self._overridden = () if taken_over else settings().overridden_options(task.name)
        self._can_run_on: set[Adapter] = set()

    @cached_property
    def options(self) -> Options:
        if self.taken_over:
            return Options(after_commit=False, backend=registry.options_of(self.name).backend)
        return super().options

    @cached_property
    def is_all_native(self) -> bool:
        """Whether every call of it is routed to the host's own broker. Ask only once a backend is configured."""
        backend = self.options.backend
        return isinstance(backend, str) and self.bridge.is_own(settings().named(backend))

    def prepare(self, message: TaskMessage, arguments: Arguments) -> Prepared:
        """The message gives each option that no override does. No value is carried, since the host carried none."""
        checks.job_name(message.name)
        using = {
            "queue": checks.queue(message.queue),
            "priority": message.priority,
            "wait_until": message.due,
            "expires": message.expires,
            "timeout": timedelta(seconds=message.timeout) if message.timeout else self.declared.timeout,
        }
        for option in self._overridden:
            using.pop(option, None)
        prepared = prepare_encoded(self, using, *arguments, as_arguments(message.content), ABSENT)
        fields = {**prepared.fields, "bridge": self.bridge.name, "attempt": message.attempt}
        prepared = prepared.replace(id=job_id(message.id), fields=fields)
        if message.has_priority or prepared.priority == DEFAULT_PRIORITY or "priority" in self._overridden:
            return prepared
        adapter = settings().named(backend_for(prepared.envelope(), self.options))
        return (
            prepared if adapter.capabilities(prepared.queue).priority else prepared.replace(priority=DEFAULT_PRIORITY)
        )

    def around_run(self, envelope: Envelope, adapter: Adapter, proceed: Callable[[], Outcome]) -> Outcome:
        if not adapter.in_process:  # a test or a web process must not be set up as a worker
            job_process.enter()
        run = RunningTask(envelope, adapter, taken_over=self.taken_over)
        return run.conclude(run.watch(proceed))

    def refusals(self, adapter: Adapter) -> Sequence[Exception]:
        if adapter in self._can_run_on:
            return ()
        found = list(self._find_refusals(adapter))
        if not found:
            self._can_run_on.add(adapter)
        return found

    def _find_refusals(self, adapter: Adapter) -> Iterator[Exception]:
        if isinstance(adapter, _OwnBroker) or self.bridge.is_own(adapter):
            return
        options = self.options
        if options.retry:
            yield UnsupportedOption(
                f"{self.name} is a bridged task, which its host retries; give it no retry override."
            )
        if options.debounce or (options.limit and options.limit.on_conflict == "discard"):
            yield UnsupportedOption(
                f"{self.name} is a bridged task, whose caller may wait for each call. So an override cannot give it "
                "debounce or on_conflict='discard'; make it a job first."
            )
        for option, sentence in self.task.needs.items():
            if not (self.taken_over or getattr(options, option)):
                yield UnsupportedOption(f"{self.name}: {sentence}")
        if self.at_most_once and not (adapter.in_process or implements(adapter, Consuming) or store_for(adapter)):
            yield self.cannot_tell(adapter)

    def cannot_tell(self, adapter: Adapter) -> UnsupportedOption:
        return UnsupportedOption(
            f"{self.name} must never start twice, and {adapter.name} cannot tell whether a message that comes again "
            'had begun. Give configure(store="redis://..."), or let the task be acknowledged late.'
        )

    def changes(self) -> Sequence[str]:
        return self.task.changes


class BridgedTasks:
    """The jobs for all of one host's tasks, which are made as they are asked for."""

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.loaded = False
        self._declared: dict[str, tuple[Settings, int, BridgedTask]] = {}
        """Each with the settings and the number of jobs under which it was found. Either may give its name to a job."""

    def load(self) -> None:
        if not self.loaded:
            self.bridge.load()
            self.loaded = True
            self._declared.clear()
            runtime[Registry].named_queues = None
            self._declare_schedules()

    def _declare_schedules(self) -> None:
        """A periodic task that is routed natively is still sent by its host's worker."""
        for schedule in self.bridge.schedules():
            timetable = covering(schedule.times, schedule.timezone)
            ever_comes = timetable.after(time.time()) < math.inf  # 30 February does not
            is_native = settings().has_a_backend and self.for_sending(schedule.task).is_all_native
            if ever_comes and not is_native:
                declare(HostSchedule(schedule.name, schedule.task, timetable, partial(self._send_tick, schedule.task)))

    def _send_tick(self, name: str, id: str, tick: float | None) -> Envelope | None:
        message = self.bridge.tick(name, id, None if tick is None else datetime.fromtimestamp(tick, UTC))
        return enqueue(self.for_sending(name).prepare(message, ((), {}))) if message else None

    def all(self) -> list[Declaration]:
        """The list is empty until they are loaded, since a process that only sends has no need to list them."""
        if not self.loaded:
            return []
        found = map(self.find, self.bridge.task_names())
        return [task for task in found if task and not task.taken_over]

    def queues(self) -> Iterable[str]:
        return self.bridge.queues() if self.loaded else ()

    def find(self, name: str) -> BridgedTask | None:
        current, jobs = settings(), runtime[Registry].jobs
        known = self._declared.get(name)
        if known and known[0] is current and known[1] == len(jobs):
            return known[2]
        taken_over = registry.find_job(name) is not None  # it searches the aliases of every job
        task = self.bridge.task(name)
        if task is None and not taken_over:
            return None
        found = BridgedTask(self.bridge, task or _elsewhere(name), taken_over=taken_over)
        self._declared[name] = current, len(jobs), found
        return found

    def for_sending(self, name: str) -> BridgedTask:
        """A task may be sent by its name alone, from a process that does not have it."""
        return self.find(name) or BridgedTask(self.bridge, _elsewhere(name))

    def carry(self, content: bytes, queue: str) -> Envelope:
        message = self.bridge.describe(content, queue)
        task = self.for_sending(message.name)
        options = task.options
        computes = options.features or callable(options.queue) or callable(options.priority)
        return task.prepare(message, self.bridge.arguments(message.content) if computes else ((), {})).envelope()

    def adapter_for(self, adapter: Adapter) -> Adapter:
        return self._native if self.bridge.is_own(adapter) else adapter

    @cached_property
    def _native(self) -> Adapter:
        return _OwnBroker(self.bridge)


def _elsewhere(name: str) -> HostTask:
    return HostTask(name=name, function=lambda *args, **kwargs: None)


class _OwnBroker(Adapter):
    """Turns bridged tasks native again. All that they ask for is in their messages."""

    def __init__(self, bridge: Bridge) -> None:
        self.name = f"the host's own {bridge.name} broker"
        self._bridge = bridge

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities()

    def send(self, envelopes: Sequence[Envelope]) -> None:
        confirmed: list[str] = []
        for envelope in map(settings().keys.open, envelopes):
            try:
                self._bridge.send_natively(content_of(envelope.arguments), revived=envelope.revived)
            except BrokerError as error:
                error.confirmed = frozenset(confirmed)
                raise
            confirmed.append(envelope.id)

    def park(self, parked: Parked) -> None:
        raise lacks(self, "has no failed set")

    def place(self) -> Hashable:
        return self.name


def install(bridge: Bridge) -> BridgedTasks:
    """Make the host's tasks known as jobs."""
    bridged = runtime[Registry].bridged
    earlier = bridged.get(bridge.name)
    if earlier and earlier.bridge.application != bridge.application:
        raise ConfigurationError(
            f"{earlier.bridge.application} is bridged already, and a worker could not tell its tasks from those of "
            f"{bridge.application}. Bridge each in processes of its own, with its own queue_prefix."
        )
    tasks = bridged[bridge.name] = BridgedTasks(bridge)
    return tasks
