"""The keys under which a job meets its limit and its rate."""

from unijob._config.registry import Declaration
from unijob._features.base import digest
from unijob._serialization.envelope import Envelope
from unijob.store.base import Store


def limit_keys(store: Store, job: Declaration, envelope: Envelope) -> list[str]:
    limit = job.options.limit
    if not limit:
        return []
    return _keys(store, job, limit.group, envelope.limit_key if limit.key else None)


def rate_keys(store: Store, job: Declaration, envelope: Envelope) -> list[str]:
    rate = job.options.rate
    if not rate:
        return []
    return _keys(store, job, rate.group, envelope.rate_key if rate.key else None)


def _keys(store: Store, job: Declaration, group: str | None, key: str | None) -> list[str]:
    """A job counts under each of its names, so that it shares a key with the releases before and after a rename."""
    if group:
        scopes = [f"group {group}"]
    else:
        scopes = [f"job {name}" for name in dict.fromkeys([*job.options.aliases, job.name])]
    return [digest(store.scoped(f"{scope} {key}")) for scope in scopes]
