"""An AMQP URL's parts, read once for both client libraries."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError

_TLS_FILES = {"cacertfile": "ca_certs", "certfile": "certfile", "keyfile": "keyfile"}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    user: str
    password: str = field(repr=False)
    vhost: str
    heartbeat: int
    """For a worker's connection. Nothing reads a producer's while it is idle, so that one has none."""
    tls: dict[str, Any] | bool
    """py-amqp's `ssl` argument, or a ready `context`. From a URL, the certificate and the host's name are checked."""

    @staticmethod
    def of(url: BackendURL) -> "Address":
        secure = url.broker == "amqps"
        allowed = ["heartbeat", *(_TLS_FILES if secure else ())]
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
        )
