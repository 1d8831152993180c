"""An e-mail backend that queues: EMAIL_BACKEND = "unijob.contrib.django.mail.EmailBackend"."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from django.conf import settings
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import punycode

from unijob.contrib.mail import Server, deliver_later, server
from unijob.errors import UnijobError

log = logging.getLogger("unijob")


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
                sender, *recipients = map(_with_ascii_domain, [message.from_email, *message.recipients()])
                try:
                    deliver_later(message.message(), sender=sender, recipients=recipients)
                    queued += 1
                except UnijobError as error:
                    if not self.fail_silently:
                        raise
                    log.warning("A mail was not queued: %s", error)
        return queued


def _with_ascii_domain(address: object) -> str:
    """As Django writes it in the headers, so that the server needs no SMTPUTF8."""
    return re.sub(r"(?<=@)[\w.-]+", lambda found: found[0] if found[0].isascii() else punycode(found[0]), str(address))
