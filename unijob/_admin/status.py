"""Whether a backend can be switched off."""

import time
from dataclasses import astuple, dataclass

from unijob._adapter.base import Adapter, Counts
from unijob._config import registry
from unijob._config.adapters import open_url
from unijob._config.settings import settings

_BETWEEN_LOOKS = 0.3


@dataclass(frozen=True)
class Standing:
    queues: dict[str, Counts]
    drained: bool | None
    """None where the broker cannot tell."""
    note: str | None = None


def every_queue(adapter: Adapter) -> list[str]:
    return sorted({*registry.known_queues(), *adapter.queues()})


def standing(adapter: Adapter, *, prefix_known: bool = True) -> Standing:
    """The prefix is not known unless the application is loaded."""
    found = _look(adapter)
    if found.drained:
        time.sleep(_BETWEEN_LOOKS)  # a job on its way from one place to the next can miss one look
        found = _look(adapter)
    if found.drained and not prefix_known and (note := under_prefixes(adapter)):
        return Standing(found.queues, None, note)
    return found


def under_prefixes(adapter: Adapter) -> str | None:
    """A sentence on the jobs that a command without the application's prefix does not see."""
    if (prefixes := adapter.prefixes()) is None:
        return "An application with a queue_prefix may have jobs here. Load yours with -A."
    url = settings().chosen
    others = {prefix: open_url(url, prefix) for prefix in prefixes if isinstance(url, str)}
    used = ", ".join(sorted(prefix for prefix, other in others.items() if not _look(other).drained))
    return f"There are jobs under the queue_prefix {used}. Load that application with -A." if used else None


def _look(adapter: Adapter) -> Standing:
    queues = every_queue(adapter)
    counts = adapter.counts(queues)
    if any(any(astuple(each)) for each in counts.values()):
        return Standing(counts, False)
    return Standing(counts, *astuple(adapter.verdict(queues)))
