"""Django. A project adds `unijob.contrib.django` to INSTALLED_APPS, and a library calls `install`."""


def install() -> None:
    """Do all that the app does, but for the outbox's table. A library calls it in its `AppConfig.ready`.

        class ThumbsConfig(AppConfig):
            def ready(self):
                unijob.contrib.django.install()

    A project that names no backend then gets the one queue that it has. Any number of libraries may call it, with or
    without the app.
    """
    from unijob.contrib.django import installing  # Django imports this package before any app is loaded

    installing.install()
