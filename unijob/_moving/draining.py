"""Whether a backend can be switched off."""

import time
from dataclasses import astuple, dataclass

from unijob._config import registry
from unijob._seam.base import Adapter, Counts

_BETWEEN_LOOKS = 0.3


@dataclass(frozen=True)
class Standing:
    queues: dict[str, Counts]
    drained: bool | None
    """None where the broker cannot tell."""
    note: str | None = None


def every_queue(adapter: Adapter) -> list[str]:
    return sorted({*registry.known_queues(), *adapter.queues()})


def standing(adapter: Adapter) -> Standing:
    first = _look(adapter)
    if not first.drained:
        return first
    time.sleep(_BETWEEN_LOOKS)  # a job on its way from one place to the next can miss one look
    return _look(adapter)


def _look(adapter: Adapter) -> Standing:
    queues = every_queue(adapter)
    counts = adapter.counts(queues)
    if any(any(astuple(each)) for each in counts.values()):
        return Standing(counts, False)
    return Standing(counts, *astuple(adapter.verdict(queues)))
