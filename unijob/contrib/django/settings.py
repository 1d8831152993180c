"""The UNIJOB setting, and the system checks."""

from typing import Any

from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from unijob._config import registry
from unijob._config.settings import configure, settings
from unijob._enqueue.routing import refused_on_its_routes
from unijob.contrib.django import outbox
from unijob.contrib.django.hosts import attached
from unijob.errors import ConfigurationError, UnijobError


def apply() -> None:
    given = getattr(django_settings, "UNIJOB", None)
    if given is None:
        outbox.choose(True)
        return
    try:
        if not isinstance(given, dict):
            raise ConfigurationError('it is a dict of configure\'s keywords, such as {"backend": "thread://"}.')
        options = {str(name).lower(): value for name, value in given.items()}
        outbox.choose(options.pop("outbox", True))
        backend = options.pop("backend", None)
        others = options.get("backends")
        if isinstance(others, dict):
            options["backends"] = {name: _backend(each) for name, each in others.items()}
        configure(_backend(backend), **options)
    except UnijobError as error:
        raise ImproperlyConfigured(f"The UNIJOB setting is wrong: {error}") from None


def on_change(setting: str, **details: Any) -> None:
    if setting == "UNIJOB":
        configure()
        apply()


def _backend(given: Any) -> Any:
    """Text that is no URL is the dotted path of the host's queue."""
    return attached(given) if isinstance(given, str) and ":" not in given else given


def check(**details: Any) -> list[Any]:
    if settings().chosen is None:
        hint = 'Set UNIJOB = {"backend": URL}, or UNIJOB_URL. To run them inline on purpose, say "inline://".'
        return [checks.Warning("No backend is configured, so jobs run inline.", hint=hint, id="unijob.W001")]
    refused = [each for job in registry.jobs() for each in refused_on_its_routes(job)]
    idle = [checks.Warning(each, id="unijob.W002") for each in registry.idle_overrides()]
    return [checks.Error(each, id="unijob.E001") for each in refused] + idle
