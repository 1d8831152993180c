"""The first promise: an option is honoured or refused."""

from collections.abc import Iterator

from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._job.options import Options
from unijob._middleware import middleware_for
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, Envelope
from unijob.errors import UnsupportedOption

_UNSET = {"queue": DEFAULT_QUEUE, "priority": DEFAULT_PRIORITY, "timeout": None}
_ALL_UNSET = tuple(_UNSET.values())


def check_capabilities(envelope: Envelope, options: Options, adapter: Adapter) -> Envelope:
    """The envelope without the wishes that the backend lacks. Raises for anything else that it lacks."""
    if (envelope.queue, envelope.priority, envelope.timeout) != _ALL_UNSET:
        for option, unset in _UNSET.items():
            if getattr(envelope, option) != unset and not supports(
                option, envelope.job, envelope.queue, options, adapter
            ):
                envelope = envelope.replace(**{option: unset})
    if envelope.run_at and envelope.run_at > envelope.enqueued_at:
        supports("delay", envelope.job, envelope.queue, options, adapter)
    for option, queue in needs_of_rules(options, envelope.queue) if options.retry else ():
        supports(option, envelope.job, queue, options, adapter)
    return envelope


def needs_of_rules(options: Options, queue: str) -> Iterator[tuple[str, str]]:
    """Each option that a job's retries need, and the queue that they need it on."""
    for rule in options.retry:
        yield "retry", queue
        if rule.queue not in (None, DEFAULT_QUEUE):
            yield "queue", rule.queue or queue
        if rule.priority not in (None, DEFAULT_PRIORITY):
            yield "priority", rule.queue or queue


def supports(option: str, job: str, queue: str, options: Options, adapter: Adapter) -> bool:
    """Whether the backend has the option on that queue. Raises if it doesn't, unless the option is a wish."""
    can = adapter.capabilities(queue)
    if getattr(can, option):
        return True
    if option in options.optional:
        return False
    raise refusal(option, job, adapter, can.fixes.get(option))


def refusal(option: str, job: str, adapter: Adapter, fix: str | None) -> UnsupportedOption:
    what = "a delay (wait, wait_until or Later)" if option == "delay" else f"the option {option}"
    wish = "" if option == "delay" else f" Or let the job run without it: optional=[{option!r}]."
    return UnsupportedOption(f"{job}: {adapter.name} cannot honour {what}. {fix or 'Use a backend that has it.'}{wish}")


def needs(options: Options, adapter: Adapter) -> list[tuple[str, str]]:
    """Each option that a job is declared with, and the queue that it needs it on."""
    # A computed queue could be any, so it is held against one that the host has not heard of.
    named = "a-computed-queue" if callable(options.queue) else options.queue
    queue = DEFAULT_QUEUE if "queue" in options.optional and not adapter.capabilities(named).queue else named
    asked = {
        ("queue", named): named != DEFAULT_QUEUE,
        ("priority", queue): options.priority != DEFAULT_PRIORITY,
        ("timeout", queue): options.timeout,
    }
    return list(dict.fromkeys([*(need for need, given in asked.items() if given), *needs_of_rules(options, queue)]))


def refusals(job: Declaration, adapter: Adapter) -> Iterator[str]:
    """What would be refused of a job's own options."""
    for option, queue in needs(job.options, adapter):
        try:
            supports(option, job.name, queue, job.options, adapter)
        except UnsupportedOption as refused:
            yield str(refused)
    for middleware in middleware_for(job.options):
        if lacking := middleware.refusal(job, adapter):
            yield str(lacking)
