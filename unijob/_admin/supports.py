"""`unijob.supports`, by which a library asks what its host's set-up can do."""

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.refusal import ANY_QUEUE
from unijob._features.base import store_for
from unijob._job.options import DEFAULT_BACKEND
from unijob._serialization.envelope import DEFAULT_QUEUE
from unijob.errors import InvalidOption, suggestion

_FEATURES = ("background", "queue", "priority", "delay", "timeout", "retry", "store")


def supports(feature: str) -> bool:
    """Tell whether jobs have "background", "queue", "priority", "delay", "timeout", "retry" or a "store" here.

        if unijob.supports("delay"):
            remind.using(wait=3600).enqueue(user)

    "background" is false where jobs run in their caller. With several backends, all have to have the feature. Ask
    when you enqueue, and not as your module is imported, since the application may not be configured by then.
    """
    if feature not in _FEATURES:
        raise InvalidOption(
            f"supports does not know {feature!r}.{suggestion(str(feature), _FEATURES)} "
            f"Choose from {', '.join(_FEATURES)}."
        )
    current = settings()
    return all(_has(current.named(name), feature) for name in (DEFAULT_BACKEND, *current.backends))


def _has(adapter: Adapter, feature: str) -> bool:
    if feature == "background":
        return not adapter.in_caller
    if feature == "store":
        return store_for(adapter) is not None
    if feature == "queue":  # a host such as django-rq has only the queues that it lists
        queues = [ANY_QUEUE, *registry.known_queues()]
        return any(adapter.capabilities(queue).queue for queue in queues if queue != DEFAULT_QUEUE)
    return bool(getattr(adapter.capabilities(DEFAULT_QUEUE), feature))
