"""The worker's SMTP settings. They are never part of a message."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from unijob._seam.url import BackendURL
from unijob.errors import ConfigurationError

_SCHEMES: dict[str, tuple[Literal["tls", "starttls", "none"], int]] = {
    "smtps": ("tls", 465),
    "smtp": ("starttls", 587),
    "smtp+insecure": ("none", 25),
}


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    security: Literal["tls", "starttls", "none"] = "starttls"
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    certfile: str | None = None
    keyfile: str | None = None


_configured: Server | None = None
fallbacks: list[Callable[[], Server]] = []
"""A framework's own settings, for when none are given here."""


def configure(server: str | Server | None) -> None:
    """Give the worker its server, in place of UNIJOB_SMTP_URL: smtp://user:password@host uses STARTTLS."""
    global _configured
    _configured = _parse(server) if isinstance(server, str) else server


def current_server() -> Server:
    if _configured:
        return _configured
    if url := os.environ.get("UNIJOB_SMTP_URL", "").strip():
        return _parse(url)
    if fallbacks:
        return fallbacks[-1]()
    raise ConfigurationError("This worker has no SMTP server; set UNIJOB_SMTP_URL, and retry the job.")


def _parse(text: str) -> Server:
    url = BackendURL(text)
    if url.scheme in _SCHEMES and url.query:
        raise ConfigurationError("An SMTP URL takes no options; remove the ? and what follows it.")
    if url.scheme not in _SCHEMES or not url.host:
        raise ConfigurationError(
            f"{url} is not an SMTP URL; write smtp://user:password@host:587 for STARTTLS, smtps:// for TLS, "
            "or smtp+insecure:// for neither."
        )
    security, port = _SCHEMES[url.scheme]
    return Server(url.host, url.port or port, security, url.username, url.password)
