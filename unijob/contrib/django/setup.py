"""Importing this sets Django up, so that `-A unijob.contrib.django.setup` loads the whole project."""

import django
from django.apps import apps

from unijob._adapter.attached import AttachedAdapter
from unijob._config.settings import settings

if not apps.ready:
    django.setup()


def __getattr__(name: str) -> object:
    """`app` is the host's Huey or Dramatiq broker, for the stock commands that ask for one."""
    adapter = settings().adapter if name == "app" else None
    if not isinstance(adapter, AttachedAdapter):
        raise AttributeError(name)
    return adapter.app
