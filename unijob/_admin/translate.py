"""A host's tasks and schedules as a Python module of jobs."""

import ast
import sys
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Translating, implements, require
from unijob._adapter.task_code import innermost
from unijob._adapter.tasks import Backoff, NativeSchedule, NativeTask
from unijob._admin.adoption import explained, not_taken_over
from unijob._config import registry
from unijob._hooks.events import printable
from unijob._job.rate import Rate
from unijob._job.retry import Retry
from unijob._serialization.envelope import DEFAULT_QUEUE, JOB_NAME
from unijob.errors import ConfigurationError

_CRON_RANGES = range(60), range(24), range(1, 32), range(1, 13), range(7)
_COMMENT_WIDTH = 110
_HEADER = """\
# Each job runs its task's function. Move its options to @unijob.job(...) on that function when the task goes.
# Attach with adopt=True, and the jobs also take the tasks' messages. Turn the old scheduler off before this runs.
"""


def translate(adapter: Adapter, modules: Sequence[str]) -> str:
    """`modules` are those that load the application."""
    host = adapter
    if not implements(host, Translating):
        raise ConfigurationError(
            f"{adapter.name} has no registered tasks. Load, with -A, an application that attaches to Celery, Dramatiq "
            "or Huey. RQ registers none; see docs/translating.md for its options."
        )
    tasks = [task for task in require(host, Translating).native_tasks() if not registry.find_job(task.name)]
    obstacles = {task.name: _obstacles(task) for task in tasks}
    tasks = [task for task in tasks if not obstacles[task.name]]
    for task in tasks:
        queue = str(task.options.get("queue", DEFAULT_QUEUE))
        if "priority" in task.options and not adapter.capabilities(queue).priority:
            task.options["optional"] = ["priority"]
            task.notes.append("Its priority has no effect with these settings; see docs/attaching.md.")

    # A comment is written once, however many tasks it is true of.
    untranslated = [
        _comment([f"Not translated: {', '.join(names)}. {obstacle}"])
        for obstacle, names in _names_by_sentence(obstacles).items()
    ]
    notes = _names_by_sentence({task.name: task.notes for task in tasks})
    common = {note: names for note, names in notes.items() if len(names) > 1}
    remarks = [
        _comment([f"For {'each job' if len(names) == len(tasks) else 'each of ' + ', '.join(names)}: {note}"])
        for note, names in common.items()
    ]

    module = _Module({"unijob", *modules, *(innermost(task.function).__module__ for task in tasks)})
    jobs = [module.job(task, [note for note in task.notes if note not in common]) for task in tasks]
    schedules = [module.schedule(schedule, adapter) for schedule in require(host, Translating).native_schedules()]
    imports = [f"import {name}\n" for name in sorted(module.imports)]
    top = "".join([_HEADER, *imports, *_app_imports(adapter, modules)])
    return "\n".join([top, *untranslated, *remarks, *jobs, *schedules])


def _obstacles(task: NativeTask) -> list[str]:
    """Give a sentence for each reason why a job around the task's function would not do what the task does."""
    lacking = explained(not_taken_over(task, None))
    if lacking:
        return [f"A job would differ, since {what}. Give the job {needs}." for what, needs in lacking.items()]
    if not _is_reachable(task):
        return ["It is not a function at the top of a module."]
    if not JOB_NAME.match(task.name):
        return ["A job cannot have that name."]
    return []


def _names_by_sentence(sentences: dict[str, list[str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, its_sentences in sentences.items():
        for sentence in its_sentences:
            names[sentence].append(name)
    return names


def _app_imports(adapter: Adapter, modules: Sequence[str]) -> Iterator[str]:
    for module in modules:
        for name, value in vars(sys.modules[module]).items():
            if value is getattr(adapter, "app", adapter):
                yield f"from {module} import {name}  # noqa: F401 (the worker finds it here)\n"


def problems_of_adoption(adapter: Adapter) -> Iterator[str]:
    """Give a sentence for each option and each behaviour of an adopted task that its job lacks."""
    if not (implements(adapter, Translating) and require(adapter, Translating).adopts):
        return
    for task in require(adapter, Translating).native_tasks():
        job = registry.find_job(task.name)
        if job is None:
            continue
        for option, theirs in task.stated.items():
            if not getattr(job.options, option):
                given = f"{option}={_Module(set()).source(task.options[option])}"
                yield f"{job.name}: the task that it adopts has {theirs}, which the job lacks. Give it {given}."
        for what, needs in explained(not_taken_over(task, job)).items():
            yield (
                f"{job.name}: the task that it adopts does more than the job, since {what}. Give the job {needs}; "
                "or remove the old task."
            )


def cron(times: Sequence[Collection[int]]) -> str | None:
    """Return the cron expression in which all five fields have to match, if there is one.

    Cron takes a day or a weekday when both are given, unless one of the two fields starts with a star.
    """
    minute, hour, day, month, weekday = (
        "*" if set(values) >= set(whole) else _listed(values) for values, whole in zip(times, _CRON_RANGES, strict=True)
    )
    if day != "*" and weekday != "*":
        if 1 in times[2]:
            day = f"*/31,{day}"  # which adds only the 1st
        elif 0 in times[4]:
            weekday = f"*/7,{weekday}"  # or only Sunday
        else:
            return None
    return f"{minute} {hour} {day} {month} {weekday}"


class _Module:
    """The module that is being written. It collects the imports that its code needs."""

    def __init__(self, imports: set[str]) -> None:
        self.imports = imports
        self._variables: dict[str, str] = {}
        self._has_an_interval = False

    def job(self, task: NativeTask, notes: Sequence[str]) -> str:
        function = innermost(task.function)
        taken = {*self._variables.values(), *(name.partition(".")[0] for name in self.imports)}
        variable = function.__name__
        while variable in taken:
            variable += "_job"
        self._variables[task.name] = variable
        arguments = [f"{function.__module__}.{function.__name__}.{task.attribute}", f"name={task.name!r}"]
        arguments += [f"{option}={self.source(value)}" for option, value in task.options.items()]
        lines = "".join(f"    {argument},\n" for argument in arguments)
        return f"{_comment(notes)}{variable} = unijob.job(\n{lines})\n"

    def schedule(self, schedule: NativeSchedule, adapter: Adapter) -> str:
        notes = list(schedule.notes)
        expression = cron(schedule.times) if schedule.times else None
        obstacle = self._obstacle(schedule, expression)
        if obstacle:
            return _comment([f"Not translated: the schedule {schedule.name}, since {obstacle}.", *notes])

        using = dict(schedule.using)
        if "priority" in using and not adapter.capabilities(str(using.get("queue", DEFAULT_QUEUE))).priority:
            del using["priority"]
            notes.append("Its priority is left out, since it has no effect with these settings.")
        if using.get("queue", DEFAULT_QUEUE) != DEFAULT_QUEUE:
            notes.append(f"Name {using['queue']!r} in configure(queues=[...]), unless a job has that queue.")
        job = self._variables[schedule.task]
        if using:
            job += f".using({', '.join(f'{option}={self.source(value)}' for option, value in using.items())})"
        call = [repr(argument) for argument in schedule.args]
        if schedule.kwargs:
            call.append(f"**{dict(schedule.kwargs)!r}")
        if expression:
            when = f"cron={expression!r}, timezone={schedule.timezone!r}"
            if "*/31," in expression or "*/7," in expression:
                notes.append("The star before the list makes cron ask for both the day and the weekday, as before.")
        else:
            when = f"every={schedule.every:.10g}"
            if not self._has_an_interval:
                notes.append("An interval now ticks at the multiples of its length, and not from its last tick.")
            self._has_an_interval = True
        return f"{_comment(notes)}unijob.schedule({schedule.name!r}, {job}.prepare({', '.join(call)}), {when})\n"

    def _obstacle(self, schedule: NativeSchedule, expression: str | None) -> str | None:
        if schedule.task not in self._variables:
            return f"this module declares no job {schedule.task}"
        if not _is_literal([list(schedule.args), dict(schedule.kwargs)]):
            return "its arguments are not plain values"
        if schedule.times and not expression:
            return "it needs both a day and a weekday. Schedule it by the weekday, and let the job check the day"
        if schedule.times and not schedule.timezone:
            return f"it goes by the machine's time zone. Give timezone= with cron={expression!r}"
        if not (schedule.times or schedule.every):
            return "it is neither an interval nor a crontab"
        return None

    def source(self, value: object) -> str:
        match value:
            case Retry():
                errors = value.on[0] if len(value.on) == 1 else value.on
                arguments = f"on={self.source(errors)}, attempts={value.attempts}"
                if value.wait is not None:
                    arguments += f", wait={self.source(value.wait)}"
                return f"unijob.Retry({arguments})"
            case Rate():
                return f"unijob.Rate({value.n}, per={self.source(value.per)})"
            case Backoff():
                wait = f"{value.first:.10g} * {value.factor:.10g} ** (n - 1)"
                if value.most:
                    wait = f"min({wait}, {value.most:.10g})"
                return f"lambda n, error: {wait}"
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
    function = innermost(task.function)
    if "<" in getattr(function, "__qualname__", "<an object>"):
        return False
    in_its_module = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return hasattr(in_its_module, task.attribute.partition(".")[0])


def _is_literal(value: object) -> bool:
    with suppress(ValueError, SyntaxError):
        return bool(ast.literal_eval(repr(value)) == value)
    return False


def _listed(values: Collection[int]) -> str:
    """Write numbers as cron does, such as "1-3,7"."""
    runs: list[tuple[int, int]] = []
    for value in sorted(values):
        if runs and runs[-1][1] == value - 1:
            runs[-1] = runs[-1][0], value
        else:
            runs.append((value, value))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _comment(notes: Sequence[str]) -> str:
    lines = []
    for note in notes:
        lines += textwrap.wrap(printable(note), _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)
