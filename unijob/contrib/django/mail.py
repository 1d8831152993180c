"""An e-mail backend that queues: EMAIL_BACKEND = "unijob.contrib.django.mail.EmailBackend"."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import django
from django.conf import settings
from django.core.mail.backends.base import BaseEmailBackend
from django.utils.encoding import punycode

from unijob._runtime import runtime
from unijob.contrib.mail import Server, deliver_later
from unijob.contrib.mail.server import DEFAULT_MAILER, Servers
from unijob.errors import ConfigurationError, UnijobError

log = logging.getLogger("unijob")

_USUAL_PORTS = {"tls": 465, "starttls": 587, "none": 25}
_SETTINGS = {
    "host": "EMAIL_HOST",
    "port": "EMAIL_PORT",
    "use_ssl": "EMAIL_USE_SSL",
    "use_tls": "EMAIL_USE_TLS",
    "username": "EMAIL_HOST_USER",
    "password": "EMAIL_HOST_PASSWORD",
    "ssl_certfile": "EMAIL_SSL_CERTFILE",
    "ssl_keyfile": "EMAIL_SSL_KEYFILE",
    "timeout": "EMAIL_TIMEOUT",
}


def install() -> None:
    runtime[Servers].frameworks = _from_settings


def _from_settings(mailer: str) -> Server | None:
    if hasattr(settings, "MAILERS") and django.VERSION >= (6, 1):
        if mailer not in settings.MAILERS:
            raise ConfigurationError(f"This worker's MAILERS has no {mailer!r}; add it, and retry the job.")
        given = settings.MAILERS[mailer].get("OPTIONS", {})
    else:
        given = {option: getattr(settings, setting) for option, setting in _SETTINGS.items()}
    if not given.get("host"):
        return None
    security: Any = "none"
    if given.get("use_ssl"):
        security = "tls"
    elif given.get("use_tls"):
        security = "starttls"
    port = int(given.get("port") or _USUAL_PORTS[security])
    user, password = given.get("username"), given.get("password")
    certfile, keyfile = given.get("ssl_certfile"), given.get("ssl_keyfile")
    timeout = given.get("timeout") or Server.timeout
    return Server(given["host"], port, security, user, password, certfile, keyfile, timeout)


class EmailBackend(BaseEmailBackend):
    """In MAILERS, it takes the OPTIONS of Django's SMTP backend. The worker reads them from its own settings."""

    def __init__(self, fail_silently: bool = False, alias: str | None = None, **options: Any) -> None:
        stated = settings.MAILERS[alias].get("OPTIONS", {}) if alias else {}
        for name, value in sorted(options.items()):
            if name in stated and name not in _SETTINGS:
                raise TypeError(f"MAILERS[{alias!r}] has the option {name}, which queued mail does not take.")
            if value is not None and value != stated.get(name) and not name.startswith("_"):
                raise TypeError(f"Queued mail is sent with the worker's SMTP settings, so {name} cannot be given here.")
        self.alias, self.fail_silently = alias, fail_silently

    def send_messages(self, messages: Iterable[Any]) -> int:
        queued = 0
        for message in messages:
            if message.recipients():
                sender, *recipients = map(_with_ascii_domain, [message.from_email, *message.recipients()])
                try:
                    deliver_later(
                        message.message(), sender=sender, recipients=recipients, mailer=self.alias or DEFAULT_MAILER
                    )
                    queued += 1
                except UnijobError as error:
                    if not self.fail_silently:
                        raise
                    log.warning("A mail was not queued: %s", error)
        return queued


def _with_ascii_domain(address: object) -> str:
    """Write the domain as Django does in the headers, so that the server needs no SMTPUTF8."""
    return re.sub(r"(?<=@)[\w.-]+", lambda found: found[0] if found[0].isascii() else punycode(found[0]), str(address))
