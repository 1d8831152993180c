"""The workers that are alive, and what they have got done lately."""

from unijob._config.settings import settings
from unijob._features.heartbeats.records import Beat, Heartbeats


def workers() -> list[Beat]:
    """The runs of a stock worker's pool are its own. Raises `ConfigurationError` without a store."""
    beats = {(beat.host, beat.pid): beat for beat in _heartbeats().alive()}
    for beat in list(beats.values()):
        if beat.parent and (parent := beats.get((beat.host, beat.parent))):
            parent.runs += beats.pop((beat.host, beat.pid)).runs
    return [beats[key] for key in sorted(beats)]


def throughput() -> list[tuple[int, int]]:
    return _heartbeats().throughput()


def _heartbeats() -> Heartbeats:
    return Heartbeats(settings().require_store("Seeing workers and their runs"))
