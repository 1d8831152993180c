"""What holds for every set-up that unijob builds from a URL."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from unijob.adapter import Adapter, BackendURL, Capabilities
from unijob.errors import BrokerError

# Both kinds of waiting, one after the other, stay below the 10 s that a failed send may take.
CONNECT_TIMEOUT = 2.5
ANSWER_TIMEOUT = 4.5

_EVERYTHING = Capabilities()


class OwnedAdapter(Adapter):
    """unijob owns the settings, so every option is available, in a namespace that nothing else uses."""

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        self.url = url
        self.name = str(url)
        # A prefix has no colon, and one follows the namespace in every name, so no two namespaces overlap.
        self.namespace = ".".join(filter(None, ["unijob", url.backend, prefix]))

    def capabilities(self, queue: str) -> Capabilities:
        return _EVERYTHING


@contextmanager
def translated(url: BackendURL, *errors: type[Exception]) -> Iterator[None]:
    """Turn a client library's errors into BrokerError, without the password."""
    try:
        yield
    except errors as error:
        said = f"{type(error).__name__}: {error}".rstrip(". :")
        safe = url.scrub(said)
        raise BrokerError(f"{url} failed ({safe}). Check the URL, and that the broker is up.") from (
            error if safe == said else None
        )


def set_log_level(level: int, *loggers: str) -> None:
    for name in loggers:
        logging.getLogger(name).setLevel(level)
