"""An AMQP URL's parts, read once for both client libraries."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError

_TLS_FILES = {"cacertfile": "ca_certs", "certfile": "certfile", "keyfile": "keyfile"}
_LOGIN_METHODS = ("PLAIN", "AMQPLAIN", "EXTERNAL")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    user: str
    password: str = field(repr=False)
    vhost: str
    heartbeat: int
    """The seconds between a worker's heartbeats. A producer has none, since nothing reads its idle connection."""
    tls: dict[str, Any] | bool
    """py-amqp's `ssl` argument, or a ready `context`. From a URL, the certificate and the host's name are checked."""
    login_method: str | None = None
    """The SASL mechanism. With "EXTERNAL", the TLS certificate names the user, and the password is not sent."""

    @staticmethod
    def of(url: BackendURL) -> "Address":
        secure = url.broker == "amqps"
        allowed = ["heartbeat", "auth_mechanism"]
        if secure:
            allowed += _TLS_FILES
        if unknown := sorted(url.query.keys() - allowed):
            raise ConfigurationError(f"{url} has no option {unknown[0]!r}. It takes: {', '.join(allowed)}.")
        heartbeat = url.query.get("heartbeat", "7")  # the server drops a silent worker after up to three
        if not heartbeat.isdecimal():
            raise ConfigurationError(f"{url}: heartbeat is a whole number of seconds.")
        files = {theirs: url.query[ours] for ours, theirs in _TLS_FILES.items() if ours in url.query}
        for file in files.values():
            if not Path(file).is_file():
                raise ConfigurationError(f"{url} names the file {file!r}, which does not exist.")
        host = url.host or "localhost"
        return Address(
            host=host,
            port=url.port or (5671 if secure else 5672),
            user=url.username or "guest",
            password=url.password or "guest",
            vhost=url.path[1:] or "/",
            heartbeat=int(heartbeat),
            tls={"server_hostname": host, **files} if secure else False,
            login_method=_login_method(url),
        )


def _login_method(url: BackendURL) -> str | None:
    if "auth_mechanism" not in url.query:
        return None
    method = url.query["auth_mechanism"].upper()
    if method not in _LOGIN_METHODS:
        raise ConfigurationError(f"{url}: auth_mechanism is one of {', '.join(_LOGIN_METHODS).lower()}.")
    if method == "EXTERNAL" and "certfile" not in url.query:
        raise ConfigurationError(f"{url}: auth_mechanism=external logs in by certificate. Use amqps, with certfile=.")
    return method
