"""A host's tasks and schedules as a Python module of jobs."""

import ast
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Translating, supports
from unijob._adapter.tasks import Backoff, NativeSchedule, NativeTask
from unijob._config import registry
from unijob._hooks.events import printable
from unijob._job.rate import Rate
from unijob._job.retry import Retry
from unijob._serialization.envelope import JOB_NAME
from unijob.errors import ConfigurationError

_RANGES = range(60), range(24), range(1, 32), range(1, 13), range(7)
_HEADER = """\
# Each job runs its task's function. Move its options to @unijob.job(...) on that function when the task goes.
# Attach with adopt=True, and the jobs also take the tasks' messages. Turn the old scheduler off before this runs.
"""


def translate(adapter: Adapter, modules: Sequence[str]) -> str:
    """`modules` are those that load the application."""
    host = adapter
    if not supports(host, Translating):
        raise ConfigurationError(
            f"{adapter.name} has no registered tasks. Load, with -A, an application that attaches to Celery, Dramatiq "
            "or Huey. RQ registers none; see docs/translating.md for its options."
        )
    module = _Module({"unijob", *modules})
    tasks = [task for task in host.native_tasks() if not registry.find(task.name)]
    module.imports |= {task.function.__module__ for task in tasks if _is_reachable(task)}
    for task in tasks:
        if "priority" in task.options and not adapter.capabilities(str(task.options.get("queue", "default"))).priority:
            task.options["optional"] = ["priority"]
            task.notes.append("Its priority has no effect with these settings; see docs/attaching.md.")
    parts = [*map(module.job, tasks), *map(module.schedule, host.native_schedules())]
    imports = "".join(f"import {name}\n" for name in sorted(module.imports))
    return "\n".join([_HEADER + imports + "".join(_app_imports(adapter, modules)), *parts])


def _app_imports(adapter: Adapter, modules: Sequence[str]) -> Iterator[str]:
    for module in modules:
        for name, value in vars(sys.modules[module]).items():
            if value is getattr(adapter, "app", adapter):
                yield f"from {module} import {name}  # noqa: F401 (the worker finds it here)\n"


def lacking_options(adapter: Adapter) -> Iterator[str]:
    """An adopted task's options apply only to its own messages, and not to its job's."""
    for task in adapter.native_tasks() if supports(adapter, Translating) and adapter.adopts else ():
        job = registry.find(task.name)
        for option, theirs in task.stated.items():
            if job and not getattr(job.options, option):
                given = f"{option}={_Module(set()).source(task.options[option])}"
                yield f"{job.name}: the task that it adopts has {theirs}, which the job lacks. Give it {given}."


def cron(times: Sequence[Collection[int]]) -> str | None:
    """Cron takes a day or a weekday when both are given, unless one of the two fields starts with a star."""
    fields = ["*" if set(each) >= set(whole) else _listed(each) for each, whole in zip(times, _RANGES, strict=True)]
    if "*" not in (fields[2], fields[4]):
        if 1 in times[2]:
            fields[2] = f"*/31,{fields[2]}"  # which adds only the 1st
        elif 0 in times[4]:
            fields[4] = f"*/7,{fields[4]}"  # or only Sunday
        else:
            return None
    return " ".join(fields)


class _Module:
    def __init__(self, imports: set[str]) -> None:
        self.imports = imports
        self._variables: dict[str, str] = {}

    def job(self, task: NativeTask) -> str:
        function, name = task.function, task.function.__name__
        if not (_is_reachable(task) and JOB_NAME.match(task.name)):
            return _comment([f"Not translated: {task.name} is not a function at the top of a module.", *task.notes])
        variable = name
        while variable in {*self._variables.values(), *(each.partition(".")[0] for each in self.imports)}:
            variable += "_job"
        self._variables[task.name] = variable
        options = (f"{option}={self.source(value)}" for option, value in {"name": task.name, **task.options}.items())
        arguments = "".join(f"    {each},\n" for each in (f"{function.__module__}.{name}.{task.attribute}", *options))
        return f"{_comment(task.notes)}{variable} = unijob.job(\n{arguments})\n"

    def schedule(self, schedule: NativeSchedule) -> str:
        notes, expression = list(schedule.notes), schedule.times and cron(schedule.times)
        call = [*map(repr, schedule.args), *([f"**{dict(schedule.kwargs)!r}"] if schedule.kwargs else [])]
        if schedule.task not in self._variables:
            obstacle = f"this module declares no job {schedule.task}"
        elif not _is_literal([list(schedule.args), dict(schedule.kwargs)]):
            obstacle = "its arguments are not plain values"
        elif schedule.times and not expression:
            obstacle = "it needs both a day and a weekday. Schedule it by the weekday, and let the job check the day"
        elif schedule.times and not schedule.timezone:
            obstacle = f"it goes by the machine's time zone. Give timezone= with cron={expression!r}"
        elif not (schedule.times or schedule.every):
            obstacle = "it is neither an interval nor a crontab"
        else:
            using = ", ".join(f"{option}={self.source(value)}" for option, value in schedule.using.items())
            job = self._variables[schedule.task] + (using and f".using({using})")
            when = (
                f"cron={expression!r}, timezone={schedule.timezone!r}" if expression else f"every={schedule.every:.10g}"
            )
            if not expression:
                notes.append("Its ticks are now at the multiples of its length, and not counted from the last one.")
            elif "*/31," in expression or "*/7," in expression:
                notes.append("The star before the list makes cron ask for both the day and the weekday, as before.")
            return f"{_comment(notes)}unijob.schedule({schedule.name!r}, {job}.prepare({', '.join(call)}), {when})\n"
        return _comment([f"Not translated: the schedule {schedule.name}, since {obstacle}.", *notes])

    def source(self, value: object) -> str:
        match value:
            case Retry():
                given: dict[str, object] = {
                    "on": value.on[0] if len(value.on) == 1 else value.on,
                    "attempts": value.attempts,
                }
                given |= {} if value.wait is None else {"wait": value.wait}
                return f"unijob.Retry({', '.join(f'{name}={self.source(each)}' for name, each in given.items())})"
            case Rate():
                return f"unijob.Rate({value.n}, per={self.source(value.per)})"
            case Backoff():
                grown = f"{value.first:.10g} * {value.factor:.10g} ** (n - 1)"
                return (
                    f"lambda n, error: min({grown}, {value.most:.10g})" if value.most else f"lambda n, error: {grown}"
                )
            case timedelta():
                return f"{value.total_seconds():.10g}"
            case float():
                return f"{value:.10g}"
            case list() | tuple():
                items = ", ".join(map(self.source, value))
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            case type() if value.__module__ == "builtins":
                return value.__name__
            case type():
                self.imports.add(value.__module__)
                return f"{value.__module__}.{value.__qualname__}"
        return repr(value)


def _is_reachable(task: NativeTask) -> bool:
    there = getattr(sys.modules.get(task.function.__module__), task.function.__name__, None)
    return "<" not in task.function.__qualname__ and hasattr(there, task.attribute.partition(".")[0])


def _is_literal(value: object) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _listed(values: Collection[int]) -> str:
    runs: list[list[int]] = []
    for value in sorted(values):
        if runs and runs[-1][-1] == value - 1:
            runs[-1][1:] = [value]
        else:
            runs.append([value])
    return ",".join("-".join(map(str, run)) for run in runs)


def _comment(notes: Sequence[str]) -> str:
    return "".join(f"# {line}\n" for note in notes for line in textwrap.wrap(printable(note), 110))
