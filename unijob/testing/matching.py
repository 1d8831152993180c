"""Comparing a waiting job with the call that a test expects."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._serialization.envelope import Envelope


def differences(envelope: Envelope, options: Mapping[str, Any], arguments: msgspec.Raw | None = None) -> list[str]:
    """A phrase for each of these options and encoded arguments that the envelope does not have."""
    found = _options_of(envelope, expires_as_time=isinstance(options.get("expires"), datetime))
    compared = [(name, found[name], expected) for name, expected in options.items() if name in found]
    if arguments is not None:
        job = declaration_of(envelope)
        found = _by_name(job, envelope.arguments)
        compared += [(name, found[name], expected) for name, expected in _by_name(job, arguments).items()]
    return [f"{name} is {actual!r}, not {expected!r}" for name, actual, expected in compared if actual != expected]


def declaration_of(envelope: Envelope) -> Declaration:
    job = registry.find(envelope.job)
    assert job is not None
    return job


def _options_of(envelope: Envelope, *, expires_as_time: bool) -> dict[str, Any]:
    """The options as `using` would have been given them."""
    due = envelope.run_at or envelope.enqueued_at
    options = {
        "queue": envelope.queue,
        "priority": envelope.priority,
        "timeout": envelope.timeout,
        "wait_until": envelope.run_at,
        "wait": due - envelope.enqueued_at,
        "expires": envelope.expires_at,
    }
    if envelope.expires_at and not expires_as_time:
        options["expires"] = envelope.expires_at - due
    return options


def _by_name(job: Declaration, arguments: msgspec.Raw) -> dict[str, Any]:
    """The values stay encoded, so that comparing them loads no record."""
    args, kwargs = job.codec.as_json(arguments)
    bound = job.codec.bind(args, kwargs)
    bound.apply_defaults()
    return bound.arguments
