"""The worker's SMTP settings. They are never part of a message."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from unijob._adapter.url import BackendURL
from unijob._runtime import runtime
from unijob.errors import ConfigurationError

DEFAULT_MAILER = "default"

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
    timeout: float = 60


class Servers:
    configured: Server | None = None
    frameworks: Callable[[str], Server | None] | None = None
    """Gives a framework's own settings for a mailer."""


def configure(server: str | Server | None) -> None:
    """Give the worker its server, in place of UNIJOB_SMTP_URL: smtp://user:password@host uses STARTTLS."""
    runtime[Servers].configured = _parse(server) if isinstance(server, str) else server


def current_server(mailer: str) -> Server:
    """For the default mailer, unijob's own settings come first. For a named one, the framework's do."""
    url = os.environ.get("UNIJOB_SMTP_URL", "").strip()
    servers = runtime[Servers]
    ours = servers.configured
    if not ours and url:
        ours = _parse(url)
    if ours and mailer == DEFAULT_MAILER:
        return ours
    frameworks = servers.frameworks(mailer) if servers.frameworks else None
    if frameworks:
        return frameworks
    if ours:
        return ours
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
