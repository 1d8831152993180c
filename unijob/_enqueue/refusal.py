"""The first promise: an option is honoured or refused."""

from collections.abc import Iterator

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._job.options import Options
from unijob._middleware import middleware_for
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, Envelope
from unijob.errors import UnsupportedOption

ANY_QUEUE = "a-computed-queue"
"""A computed queue could be any, so it is held against this one, which no host has heard of."""

_UNSET = {"queue": DEFAULT_QUEUE, "priority": DEFAULT_PRIORITY, "timeout": None}
_ALL_UNSET = tuple(_UNSET.values())


def check_capabilities(envelope: Envelope, options: Options, adapter: Adapter) -> Envelope:
    """Return the envelope without the optional settings that the backend lacks, and raise for any other."""
    job = envelope.job
    if (envelope.queue, envelope.priority, envelope.timeout) != _ALL_UNSET:  # the usual job asks for nothing
        for option, unset in _UNSET.items():
            is_set = getattr(envelope, option) != unset
            if is_set and not supports(option, job, envelope.queue, options, adapter):
                envelope = envelope.replace(**{option: unset})
    is_delayed = envelope.run_at and envelope.run_at > envelope.enqueued_at
    if is_delayed and not supports("delay", job, envelope.queue, options, adapter):
        envelope = envelope.replace(run_at=None)
    if options.retry:
        for option, queue in needs_of_rules(options, envelope.queue):
            supports(option, job, queue, options, adapter)
    return envelope


def needs_of_rules(options: Options, queue: str) -> Iterator[tuple[str, str]]:
    """Give each option that a job's retries need, with the queue that they need it on."""
    for rule in options.retry:
        yield "retry", queue
        retry_queue = rule.queue or queue
        if rule.queue not in (None, DEFAULT_QUEUE):
            yield "queue", retry_queue
        if rule.priority not in (None, DEFAULT_PRIORITY):
            yield "priority", retry_queue


def supports(option: str, job: str, queue: str, options: Options, adapter: Adapter) -> bool:
    """Return whether the job gets the option on that queue. If it doesn't, raise, unless that is optional."""
    can = adapter.capabilities(queue)
    has_it = can_use_queue(queue, job, options, adapter) if option == "queue" else getattr(can, option)
    if has_it:
        return True
    if option in options.optional or (option == "delay" and can.skips_delays):
        return False
    raise refusal(option, job, adapter, can.fixes.get(option))


def can_use_queue(queue: str, job: str, options: Options, adapter: Adapter) -> bool:
    """An optional queue is used only if a worker is known to read it. Otherwise a library could strand its jobs."""
    can = adapter.capabilities(queue)
    if not can.queue:
        return False
    if can.usual_worker_reads or "queue" not in options.optional:
        return True
    return registry.is_named_by_the_host(queue, job)


def queues_in_use(adapter: Adapter) -> list[str]:
    """List the known queues that a backend's workers have to serve."""
    known = registry.known_queues()
    used = {DEFAULT_QUEUE}
    passed_over = set()
    for job in registry.jobs():
        for queue in job.options.named_queues():
            if can_use_queue(queue, job.name, job.options, adapter):
                used.add(queue)
            else:
                passed_over.add(queue)
    for tasks in registry.bridges():
        used.update(tasks.queues())
    idle = passed_over - used
    return [queue for queue in known if adapter.capabilities(queue).queue and queue not in idle]


def refusal(option: str, job: str, adapter: Adapter, fix: str | None) -> UnsupportedOption:
    """Make the error for an option that a backend lacks. `fix` is the adapter's own sentence on the way out."""
    what = "a delay (wait, wait_until or Later)" if option == "delay" else f"the option {option}"
    way_out = fix or "Use a backend that has it."
    return UnsupportedOption(
        f"{job}: {adapter.name} cannot honour {what}. {way_out} Or let the job run without it: optional=[{option!r}]."
    )


def needs(job: Declaration, adapter: Adapter) -> list[tuple[str, str]]:
    """List each option that a job is declared with, and the queue that it needs it on."""
    options = job.options
    named = ANY_QUEUE if callable(options.queue) else options.queue
    falls_back = "queue" in options.optional and not can_use_queue(named, job.name, options, adapter)
    queue = DEFAULT_QUEUE if falls_back else named
    found = []
    if named != DEFAULT_QUEUE:
        found.append(("queue", named))
    if options.priority != DEFAULT_PRIORITY:
        found.append(("priority", queue))
    if options.timeout:
        found.append(("timeout", queue))
    found.extend(needs_of_rules(options, queue))
    return list(dict.fromkeys(found))


def refusals(job: Declaration, adapter: Adapter) -> Iterator[str]:
    """Give a sentence for each of a job's own options that this backend would refuse."""
    if job.bridge and job.bridge.is_own(adapter):
        return
    yield from map(str, job.refusals(adapter))
    for option, queue in needs(job, adapter):
        try:
            supports(option, job.name, queue, job.options, adapter)
        except UnsupportedOption as refused:
            yield str(refused)
    for middleware in middleware_for(job.options):
        if lacking := middleware.refusal(job, adapter):
            yield str(lacking)
