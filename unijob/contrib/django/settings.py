"""The UNIJOB setting, and the system checks."""

from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from unijob._config import registry
from unijob._config.settings import configure, settings
from unijob._enqueue.routing import refused_on_its_routes
from unijob.contrib.django import outbox
from unijob.contrib.django.hosts import attached, bridge
from unijob.errors import ConfigurationError, UnijobError


def apply() -> None:
    given = getattr(django_settings, "UNIJOB", None)
    has_the_table = apps.is_installed(outbox.APP)
    if given is None:
        outbox.choose(has_the_table)
        return
    try:
        if not isinstance(given, dict):
            raise ConfigurationError('it is a dict of configure\'s keywords, such as {"backend": "thread://"}.')
        options = {str(name).lower(): value for name, value in given.items()}
        outbox.choose(options.pop("outbox", has_the_table))
        adopt = options.pop("adopt", False)
        if not isinstance(adopt, bool):
            raise ConfigurationError(f"adopt={adopt!r} is not a switch; give True or False.")
        bridged, backend, others = options.pop("bridge", None), options.pop("backend", None), options.get("backends")
        hosts = [backend, *others.values()] if isinstance(others, dict) else [backend]
        if adopt and not any(map(_is_a_path, hosts)):
            raise ConfigurationError("adopt needs a backend that names the host's queue, such as 'django_rq'.")
        if isinstance(others, dict):
            options["backends"] = {name: _backend(each, adopt) for name, each in others.items()}
        configure(_backend(backend, adopt), **options)
        if bridged is not None:
            bridge(bridged)
    except UnijobError as error:
        raise ImproperlyConfigured(f"The UNIJOB setting is wrong: {error}") from None


def on_change(setting: str, **details: Any) -> None:
    if setting == "UNIJOB":
        configure()
        apply()


def _is_a_path(given: object) -> bool:
    """Text that is no URL is the dotted path of the host's queue."""
    return isinstance(given, str) and ":" not in given


def _backend(given: Any, adopt: bool) -> Any:
    return attached(given, adopt=adopt) if _is_a_path(given) else given


def check(**details: Any) -> list[Any]:
    try:
        backend = settings().chosen
    except ConfigurationError as error:
        return [checks.Error(str(error), id="unijob.E003")]
    if backend is None:
        hint = 'Set UNIJOB = {"backend": URL}, or UNIJOB_URL. To run them inline on purpose, say "inline://".'
        return [checks.Warning("No backend is configured, so jobs run inline.", hint=hint, id="unijob.W001")]
    refused = [each for job in registry.jobs() for each in refused_on_its_routes(job)]
    # Only a worker loads the bridged tasks that an override may be for.
    unmatched = [] if registry.bridges() else registry.idle_overrides()
    idle = [checks.Warning(each, id="unijob.W002") for each in unmatched]
    return [checks.Error(each, id="unijob.E001") for each in refused] + idle
