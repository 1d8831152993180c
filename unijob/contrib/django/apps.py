import django
from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed
from django.utils.module_loading import autodiscover_modules


class UnijobConfig(AppConfig):
    name = "unijob.contrib.django"
    label = "unijob"

    def ready(self) -> None:
        from unijob.contrib.django import around, mail, outbox, records, settings, transactions

        for part in (around, mail, outbox, records, transactions):
            part.install()
        settings.apply()
        setting_changed.connect(settings.on_change)
        checks.register(settings.check, "unijob")
        autodiscover_modules("jobs")
        if django.VERSION >= (6,):
            from unijob.contrib.django import task_backend

            task_backend.discover()
