"""What a job lacks of the host's task whose place it takes. A job calls only a function, and never the task's class."""

from collections.abc import Iterable

from unijob._adapter import task_code
from unijob._adapter.tasks import Behaviour, NativeTask
from unijob._config.registry import Declaration
from unijob._hooks.hooks import hooks_for

_WAYS_OUT = {
    "function": "a function of its own (see unijob.current)",
    "retry": "retry= or unijob.Later",
    "before_enqueue": "a before_enqueue hook",
    "after_enqueue": "an after_enqueue hook",
    "around_perform": "an around_perform hook",
    "on_failure": "an on_failure hook",
}
_NO_JOB = ""


def not_taken_over(task: NativeTask, job: Declaration | None) -> list[Behaviour]:
    """Without a job, it is asked of one that would only wrap the task's function."""
    return [behaviour for behaviour in task.behaviours if not _is_taken_over(behaviour, task, job)]


def explained(behaviours: Iterable[Behaviour]) -> dict[str, str]:
    """For each thing that the task does, say what a job needs in its place."""
    needs: dict[str, dict[str, None]] = {}
    for behaviour in behaviours:
        needs.setdefault(behaviour.what, {})[_WAYS_OUT[behaviour.instead]] = None
    return {what: " and ".join(ways) for what, ways in needs.items()}


def _is_taken_over(behaviour: Behaviour, task: NativeTask, job: Declaration | None) -> bool:
    if behaviour.instead == "function":
        return job is not None and task_code.innermost(job.function) is not task_code.innermost(task.function)
    if behaviour.instead == "retry":
        return job is not None and (bool(job.options.retry) or "Later" in task_code.names_used(job.function))
    for_all_jobs = hooks_for(behaviour.instead, _NO_JOB)
    if job and len(hooks_for(behaviour.instead, job.name)) > len(for_all_jobs):
        return True
    # The hooks of an integration, such as Django's, say nothing of what the application has moved.
    beside = task_code.module_of(task_code.innermost(task.function))
    return behaviour.shared and any(
        task_code.is_applications_own(task_code.module_of(hook), beside) for hook in for_all_jobs
    )
