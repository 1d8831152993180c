from django.apps import AppConfig

from unijob.contrib.django import install


class UnijobConfig(AppConfig):
    name = "unijob.contrib.django"
    label = "unijob"

    def ready(self) -> None:
        install()
