"""An e-mail backend that queues: EMAIL_BACKEND = "unijob.contrib.django.mail.EmailBackend"."""

from collections.abc import Iterable
from typing import Any

from django.conf import settings
from django.core.mail.backends.base import BaseEmailBackend

from unijob.contrib.mail import Server, deliver_later, server
from unijob.errors import UnijobError


def install() -> None:
    server.fallbacks[:] = [_from_settings]


def _from_settings() -> Server:
    return Server(
        settings.EMAIL_HOST,
        int(settings.EMAIL_PORT),
        "tls" if settings.EMAIL_USE_SSL else "starttls" if settings.EMAIL_USE_TLS else "none",
        settings.EMAIL_HOST_USER,
        settings.EMAIL_HOST_PASSWORD,
        settings.EMAIL_SSL_CERTFILE,
        settings.EMAIL_SSL_KEYFILE,
    )


class EmailBackend(BaseEmailBackend):
    def __init__(self, fail_silently: bool = False, **options: Any) -> None:
        if given := sorted(name for name, value in options.items() if value is not None):
            raise TypeError(f"Queued mail is sent with the worker's SMTP settings, so {given[0]} cannot be given here.")
        super().__init__(fail_silently=fail_silently)

    def send_messages(self, messages: Iterable[Any]) -> int:
        queued = 0
        for message in messages:
            if message.recipients():
                try:
                    deliver_later(message.message(), sender=message.from_email, recipients=message.recipients())
                    queued += 1
                except UnijobError:
                    if not self.fail_silently:
                        raise
        return queued
