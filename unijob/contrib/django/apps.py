import django
from django.apps import AppConfig, apps
from django.core import checks
from django.core.signals import setting_changed
from django.utils.module_loading import autodiscover_modules, module_has_submodule

from unijob._config import registry


class UnijobConfig(AppConfig):
    name = "unijob.contrib.django"
    label = "unijob"

    def ready(self) -> None:
        from unijob.contrib.django import around, mail, outbox, records, settings, tenants, threads, transactions

        for part in (around, mail, outbox, records, threads, transactions):
            part.install()
        if tenants.are_used():
            tenants.install()
        settings.apply()
        setting_changed.connect(settings.on_change)
        checks.register(settings.check, "unijob")
        checks.register(outbox.check_routers, "unijob")
        autodiscover_modules("jobs")
        for app in apps.get_app_configs():  # a task that has become a job may have stayed where it was
            if module_has_submodule(app.module, "tasks"):
                registry.import_in_workers(f"{app.name}.tasks")
        if django.VERSION >= (6,):
            from unijob.contrib.django import task_backend

            task_backend.discover()
