"""Finding the queue that a Django project has, when it names no backend."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import django
from django.apps import apps
from django.conf import settings as django_settings
from django.utils.module_loading import import_string

from unijob._adapter.attached import AttachedAdapter
from unijob._adapter.base import Adapter
from unijob._attached.store_backed import StoreBackedAdapter
from unijob._config.settings import find_host_with, settings
from unijob._runtime import runtime
from unijob.contrib.django import hosts
from unijob.contrib.django.compat import celery_apps
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

# Each is the name of an app, and also the value of `backend` that attaches to it.
_APPS = ("django_rq", "django_dramatiq", "huey.contrib.djhuey")
_CELERY_MODULES = ("celery", "celery_app")


@dataclass(frozen=True)
class _Candidate:
    backend: Callable[[], str]
    """It gives the value that would name this queue in the UNIJOB setting."""
    attach: Callable[[], Adapter]


class _Found:
    adapter: Adapter | None = None


def attach() -> None:
    """Attach now, since a worker has to know unijob's task before its first message. It neither connects nor raises."""
    if settings().given is not None:
        return
    _import_the_celery_app()
    _attach_quietly()
    if runtime[_Found].adapter is None and "celery" in sys.modules:
        # A module may set Django up first, and make its Celery app after that.
        import_module("celery.signals").import_modules.connect(_attach_quietly)


def _attach_quietly(**details: Any) -> None:
    if settings().given is not None:
        return
    with suppress(ConfigurationError):  # the system check reports it, and so does each enqueue
        _host()
    find_host_with(usable_host)


def usable_host() -> Adapter | None:
    """Return the project's one queue, or None if it has none. Raise if there are several, or it cannot take jobs."""
    adapter = _host()
    behind = adapter.behind if isinstance(adapter, AttachedAdapter) else adapter
    if adapter and isinstance(behind, StoreBackedAdapter) and not (settings().store or behind.store()):
        raise ConfigurationError(
            f"This project's queue, {adapter.name}, cannot keep delayed and failed jobs. Name a Redis or a database "
            'for them with UNIJOB = {"store": URL}.'
        )
    return adapter


def _host() -> Adapter | None:
    found = runtime[_Found]
    if found.adapter:
        return found.adapter
    try:
        candidates = _candidates()
        if len(candidates) == 1:
            found.adapter = candidates[0].attach()
    except Exception as error:  # the host's own settings are read here, and may be wrong in any way
        cause = str(error) if isinstance(error, ConfigurationError) else f"It raised {type(error).__name__}."
        raise ConfigurationError(
            f'This project\'s queue cannot take jobs. {cause} Or name another with UNIJOB = {{"backend": URL}}.'
        ) from error
    if len(candidates) > 1:
        choices = " or ".join(sorted(f'"{candidate.backend()}"' for candidate in candidates))
        raise ConfigurationError(
            f'This project has several queues. Say which runs its jobs, with UNIJOB = {{"backend": ...}}: {choices}.'
        )
    return found.adapter


def _candidates() -> list[_Candidate]:
    candidates = [_on_celery(app) for app in celery_apps() if app.conf.broker_write_url]
    for name in filter(apps.is_installed, _APPS):
        candidates.append(_Candidate(partial(str, name), partial(hosts.attached, name)))
    for alias in _deferring_task_backends():
        url = f"django+tasks://{alias}"
        candidates.append(_Candidate(partial(str, url), partial(_on_tasks, alias)))
    if candidates:
        return candidates
    # A project's test settings may name no broker, and still expect the rules of an eager Celery.
    return [_on_celery(app) for app in celery_apps() if app.conf.task_always_eager][:1]


def _on_celery(app: object) -> _Candidate:
    path = partial(_path_of, app)
    return _Candidate(path, partial(hosts.attached_to, app, path))


def _on_tasks(alias: str) -> Adapter:
    from unijob.contrib.django.task_adapter import DjangoTasksAdapter

    return DjangoTasksAdapter(alias)


def _deferring_task_backends() -> list[str]:
    """Name the aliases in TASKS that have a worker of their own. If the default one has, it is the project's choice."""
    if django.VERSION < (6,):
        return []
    from django.tasks import DEFAULT_TASK_BACKEND_ALIAS
    from django.tasks.backends.dummy import DummyBackend

    from unijob.contrib.django.task_backend import UnijobBackend

    aliases = []
    for alias, given in django_settings.TASKS.items():
        backend = import_string(given["BACKEND"])
        is_djhuey = backend.__module__.startswith("huey.contrib.djhuey")  # that is a candidate already
        if backend.supports_defer and not is_djhuey and not issubclass(backend, DummyBackend | UnijobBackend):
            aliases.append(alias)
    return [DEFAULT_TASK_BACKEND_ALIAS] if DEFAULT_TASK_BACKEND_ALIAS in aliases else aliases


def _import_the_celery_app() -> None:
    """A project that does not use `shared_task` need not import its app at start, so look beside its settings."""
    package = (django_settings.SETTINGS_MODULE or "").partition(".")[0]
    if celery_apps() or not hasattr(sys.modules.get(package), "__path__"):
        return
    for name in _CELERY_MODULES:
        try:
            if find_spec(f"{package}.{name}"):
                import_module(f"{package}.{name}")
        except Exception as error:  # it may be left over from a Celery that the project no longer has
            log.warning("%s.%s is not loaded: %s: %s", package, name, type(error).__name__, error)


def _path_of(app: object) -> str:
    """Find a variable that holds a Celery app, and prefer one in a module that is named for it."""
    paths = [
        f"{name}.{variable}"
        for name, module in list(sys.modules.items())
        for variable, value in list(getattr(module, "__dict__", {}).items())
        if value is app and name.partition(".")[0] != "celery"
    ]
    return min(paths, key=lambda path: ("celery" not in path.rpartition(".")[0], len(path)), default="MODULE.app")
