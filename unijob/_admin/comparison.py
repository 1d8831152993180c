"""What would differ for a job on another backend."""

from collections.abc import Iterator

from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import TimeoutLevel
from unijob._config.registry import Declaration
from unijob._enqueue.refusal import can_use_queue, needs

_TIMEOUTS = {
    TimeoutLevel.PYTHON: "is sure to stop only Python code",
    TimeoutLevel.INTERRUPTS: "interrupts blocking calls, but does not kill",
    TimeoutLevel.KILLS: "kills a job that runs on",
}
_SET_AT_THE_CALL = {"priority": "using(priority=...)", "delay": "A delay or Later"}


def changes(job: Declaration, old: Adapter, new: Adapter) -> Iterator[str]:
    """A sentence for each. What `new` would refuse of the job's own options is left to `refusals`."""
    if job.bridge and job.bridge.is_own(new):
        return
    if job.bridge and job.bridge.is_own(old):  # its host's worker ran it, and not as a job
        yield from job.changes()
        return
    asked = dict(reversed(needs(job, old)))
    for option, queue in reversed(asked.items()):
        was, will = getattr(old.capabilities(queue), option), getattr(new.capabilities(queue), option)
        if option == "queue":
            was, will = (can_use_queue(queue, job.name, job.options, each) for each in (old, new))
        if will and not was:
            yield f"Its {option} would take effect."
        elif was and not will and option in job.options.optional:
            yield f"It would run without its {option}, which is optional."
        elif will and will != was:
            yield f"Its timeout {_TIMEOUTS[was]}; there, it {_TIMEOUTS[will]}."
    before, after = (each.capabilities(asked.get("queue", "default")) for each in (old, new))
    for option, call in _SET_AT_THE_CALL.items():
        if option not in asked and getattr(before, option) and not getattr(after, option):
            yield f"{call} would {'have no effect' if option in job.options.optional else 'be refused'}."
