"""The first promise: an option is honoured or refused."""

from unijob._config.options import Options
from unijob._seam.base import Adapter
from unijob._wire.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, Envelope
from unijob.errors import UnsupportedOption

_UNSET = {"queue": DEFAULT_QUEUE, "priority": DEFAULT_PRIORITY, "timeout": None}


def honoured(envelope: Envelope, options: Options, adapter: Adapter) -> Envelope:
    """The envelope without the wishes that the backend lacks. Raises for anything else that it lacks."""
    for option, unset in _UNSET.items():
        if getattr(envelope, option) != unset and not _grants(option, envelope.job, envelope.queue, options, adapter):
            envelope = envelope.replace(**{option: unset})
    if envelope.run_at and envelope.run_at > envelope.enqueued_at:
        _grants("delay", envelope.job, envelope.queue, options, adapter)
    if options.retry:
        _grants("retry", envelope.job, envelope.queue, options, adapter)
    for rule in options.retry:
        if rule.queue not in (None, DEFAULT_QUEUE):
            _grants("queue", envelope.job, rule.queue or envelope.queue, options, adapter)
        if rule.priority not in (None, DEFAULT_PRIORITY):
            _grants("priority", envelope.job, rule.queue or envelope.queue, options, adapter)
    return envelope


def _grants(option: str, job: str, queue: str, options: Options, adapter: Adapter) -> bool:
    if getattr(adapter.capabilities(queue), option):
        return True
    if option in options.optional:
        return False
    raise refusal(option, job, queue, adapter)


def refusal(option: str, job: str, queue: str, adapter: Adapter) -> UnsupportedOption:
    fix = adapter.capabilities(queue).fixes.get(option, "Use a backend that has it.")
    what = "a delay (wait, wait_until or Later)" if option == "delay" else f"the option {option}"
    wish = "" if option == "delay" else f" Or let the job run without it: optional=[{option!r}]."
    return UnsupportedOption(f"{job}: {adapter.name} cannot honour {what}. {fix}{wish}")
