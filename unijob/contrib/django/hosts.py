"""Attaching to the queue that a Django project has, from one `backend` value."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from django.conf import settings
from django.utils.module_loading import import_string

from unijob._adapter.base import Adapter
from unijob._runtime import runtime
from unijob._worker.app import Framework
from unijob.errors import ConfigurationError

# By the package that the host's object, or one of its base classes, comes from.
_ADAPTERS = {
    "celery": "unijob_celery.CeleryAdapter",
    "dramatiq": "unijob_dramatiq.DramatiqAdapter",
    "huey": "unijob_huey.HueyAdapter",
    "redis": "unijob_rq.RQAdapter",
}
_SET_UP = "unijob.contrib.django.setup"


_by_host: dict[tuple[int, bool], Adapter] = {}
"""An app takes one adapter, whether it was found or named, and by whichever path."""


def attached(path: str, *, adopt: bool = False) -> Adapter:
    host = import_module(path) if path == "django_rq" else _find(path)
    return attached_to(host, lambda: path, adopt=adopt)


def attached_to(host: object, path: Callable[[], str], *, adopt: bool = False) -> Adapter:
    """`path` gives the value of `backend` that names the host. Only messages need it, and it may be slow to find."""
    key = id(host), adopt
    if key not in _by_host:
        _by_host[key] = _attach(path, host, adopt)
    adapter = _by_host[key]
    runtime[Framework].worker_commands[adapter] = lambda stock: _worker_command(path(), stock)
    return adapter


def bridge(path: object) -> None:
    """Bridge the host that a value for `backend` would attach to."""
    if not isinstance(path, str) or ":" in path:
        raise ConfigurationError('bridge is the dotted path of the host\'s queue, such as "shop.celery.app".')
    host = None if path == "django_rq" else _find(path)
    library = "redis" if path == "django_rq" else _library_of(host)
    if library == "redis":
        raise ConfigurationError('RQ has no bridge, since its jobs are plain functions. Move it with "adopt": True.')
    if library is None:
        raise ConfigurationError(f"{path} is not a Celery app, a Dramatiq broker or a Huey.")
    import_string(f"unijob_{library}.bridge")(host)


def _find(path: str) -> object:
    if path == "django_dramatiq":
        return import_module("dramatiq").get_broker()
    try:
        return import_string(f"{path}.HUEY" if path == "huey.contrib.djhuey" else path)
    except ImportError as error:
        raise ConfigurationError(
            f"the backend is neither a URL nor a dotted path that can be imported: {error}"
        ) from error


def _library_of(host: object) -> str | None:
    packages = (cls.__module__.partition(".")[0] for cls in type(host).__mro__)
    return next((package for package in packages if package in _ADAPTERS), None)


def _attach(path: Callable[[], str], host: object, adopt: bool) -> Adapter:
    adapter: Adapter
    if isinstance(host, Adapter):
        if adopt:
            raise ConfigurationError(f"{path()} is an adapter already; give it adopt=True where it is made.")
        adapter = host
    elif isinstance(host, ModuleType) and host.__name__ == "django_rq":
        adapter = import_string("unijob_rq.on_django.DjangoRQAdapter")(adopt=adopt)
    elif library := _library_of(host):
        adapter = import_string(_ADAPTERS[library])(host, adopt=adopt)
    else:
        raise ConfigurationError(
            f"{path()} is not a Celery app, a Dramatiq broker, a Huey, a Redis client or an adapter."
        )
    return adapter


def _worker_command(path: str, stock: str) -> str:
    """A worker has to set Django up, or it would not know the jobs."""
    program, _, rest = stock.partition(" ")
    environment = f"DJANGO_SETTINGS_MODULE={settings.SETTINGS_MODULE}"
    if path == "django_dramatiq":
        return "python manage.py rundramatiq"
    if path.startswith("huey.contrib.djhuey"):
        return f"python manage.py run_huey {rest.partition(' ')[2]}"
    if program == "celery":  # it sets Django up by itself
        return f"{environment} {stock.replace('MODULE', path.rpartition('.')[0])}"
    if program == "huey_consumer":
        return f"{environment} huey_consumer {_SET_UP}.app {rest.partition(' ')[2]}"
    if program == "dramatiq":
        return f"{environment} dramatiq {_SET_UP}:app"
    return f"{environment} {stock.replace('MODULE', _SET_UP)}" if "MODULE" in stock else stock
