"""Attaching to the queue that a Django project has, from one `backend` value."""

from functools import cache
from importlib import import_module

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


@cache  # an app takes one adapter
def attached(path: str) -> Adapter:
    adapter: Adapter
    if path == "django_rq":
        adapter = import_string("unijob_rq.on_django.DjangoRQAdapter")()
    elif path == "django_dramatiq":
        adapter = _attach(path, import_module("dramatiq").get_broker())
    else:
        adapter = _attach(path, _find(path))
    runtime[Framework].worker_commands[adapter] = lambda stock: _worker_command(path, stock)
    return adapter


def _find(path: str) -> object:
    try:
        return import_string(f"{path}.HUEY" if path == "huey.contrib.djhuey" else path)
    except ImportError as error:
        raise ConfigurationError(
            f"the backend is neither a URL nor a dotted path that can be imported: {error}"
        ) from error


def _attach(path: str, app: object) -> Adapter:
    if isinstance(app, Adapter):
        return app
    for cls in type(app).__mro__:
        if found := _ADAPTERS.get(cls.__module__.partition(".")[0]):
            return import_string(found)(app)  # type: ignore[no-any-return]
    raise ConfigurationError(f"{path} is not a Celery app, a Dramatiq broker, a Huey, a Redis client or an adapter.")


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
