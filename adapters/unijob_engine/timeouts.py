"""How long to wait for a broker, and how to name a host's."""

import socket
from urllib.parse import quote

from unijob.adapter import BackendURL

# Both kinds of waiting, one after the other, stay below the 10 s that a failed send may take.
CONNECT_TIMEOUT = 2.5
ANSWER_TIMEOUT = 4.5


def url_of(scheme: str, host: str, port: object, password: object, path: str) -> BackendURL:
    """A host's broker as a URL, for messages."""
    place = f"[{host}]" if ":" in host else quote(host, safe="")
    if port:
        place += f":{port}"
    if password and isinstance(password, str):  # the URL has to know it, to keep it out of a driver's error
        place = f":{quote(password, safe='')}@{place}"
    return BackendURL(f"{scheme}://{place}/{quote(path.lstrip('/'))}")


def machine(host: str) -> frozenset[str]:
    """A host's addresses, which are the same under each of its names."""
    found = {str(each[4][0]) for each in socket.getaddrinfo(host, None)}
    return frozenset("127.0.0.1" if address == "::1" else address for address in found)
