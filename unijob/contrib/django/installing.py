"""Joining a Django project as it is set up, for the app or for a library."""

import logging
from importlib import import_module

import django
from django.apps import apps
from django.core import checks
from django.core.signals import setting_changed
from django.utils.module_loading import autodiscover_modules, module_has_submodule

from unijob._config import registry
from unijob._config.settings import find_host_with
from unijob._runtime import runtime
from unijob.contrib.django import around, finding, mail, outbox, records, settings, tenants, threads, transactions
from unijob.contrib.django.compat import add_command, when_set_up
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")


class _Installation:
    has_begun = False


def install() -> None:
    if not apps.models_ready:
        raise ConfigurationError("Django has not loaded its apps yet; call install() in your AppConfig.ready.")
    if runtime[_Installation].has_begun:
        return
    runtime[_Installation].has_begun = True

    for part in (around, mail, outbox, records, threads, transactions):
        part.install()
    if tenants.are_used():
        tenants.install()
    find_host_with(finding.usable_host)
    settings.apply()
    setting_changed.connect(settings.on_change)
    checks.register(settings.check, "unijob")
    checks.register(outbox.check_routers, "unijob")

    if apps.is_installed(outbox.APP):
        autodiscover_modules("jobs")
    else:
        add_command("unijob", outbox.APP)
        when_set_up(_load_jobs_as_a_guest)
    for app in apps.get_app_configs():  # a task that has become a job may have stayed where it was
        if module_has_submodule(app.module, "tasks"):
            registry.import_in_workers(f"{app.name}.tasks")
    if django.VERSION >= (6,):
        from unijob.contrib.django import task_backend

        task_backend.discover()
    # Not before, since a later app's `ready` may make the project's queue, or configure unijob itself.
    when_set_up(finding.attach)


def _load_jobs_as_a_guest() -> None:
    """The project has not asked for unijob, so a `jobs.py` that is written for something else must not stop it."""
    for app in apps.get_app_configs():
        if not module_has_submodule(app.module, "jobs"):
            continue
        try:
            import_module(f"{app.name}.jobs")
        except Exception as error:
            log.warning("%s.jobs is not loaded: %s: %s", app.name, type(error).__name__, error)
