"""Reading a PostgreSQL URL."""

import socket
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict

from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError

_DEFAULTS = {
    "connect_timeout": 3,
    "client_encoding": "utf8",
    "fallback_application_name": "unijob",
    # An idle connection to a server that has vanished is found out, and a firewall does not forget it.
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_PARTS_OF_AN_ADDRESS = ("host", "hostaddr", "port", "dbname", "service")


class Address:
    def __init__(self, url: BackendURL) -> None:
        self.url = url
        self._location = _with_escaped_credentials(url)
        try:
            given = conninfo_to_dict(f"postgresql://{self._location}")
        except psycopg.Error as error:
            # Where libpq cannot decode a part of the URL, it quotes that after a colon. It may be the password.
            reason = url.scrub(str(error).strip())
            if "query parameter" not in reason:
                reason = reason.partition(":")[0]
            raise ConfigurationError(
                f"{url} cannot be used ({reason}). After the ?, it takes libpq's parameters, such as sslmode=require."
            ) from None
        self.parameters: dict[str, Any] = {**_DEFAULTS, **given}

    def for_sqlalchemy(self) -> str:
        return f"postgresql+psycopg://{self._location}"

    def in_full(self) -> str:
        """Give the URL without its secrets, but with the parameters that say which database it means."""
        query = "&".join(f"{name}={self.url.query[name]}" for name in _PARTS_OF_AN_ADDRESS if name in self.url.query)
        return f"{self.url}?{query}" if query else str(self.url)

    def identity(self) -> tuple[str, ...]:
        """Give a value that is equal for two spellings of one database's address."""
        given = self.parameters
        host = given.get("hostaddr") or given.get("host") or ""
        if host and not host.startswith("/"):
            with suppress(OSError):
                host = socket.gethostbyname(host)
        return host, given.get("port", "5432"), given.get("dbname", given.get("user", "")), given.get("service", "")


def _with_escaped_credentials(url: BackendURL) -> str:
    """libpq and SQLAlchemy end a password at its first @, and would show the rest as a host's name in their errors."""
    credentials, at, _ = urlsplit(f"//{url.location}").netloc.rpartition("@")
    if not at:
        return url.location
    escaped = quote(url.username or "", safe="")
    if url.password:
        escaped += ":" + quote(url.password, safe="")
    return escaped + url.location.removeprefix(credentials)
