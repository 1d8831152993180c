"""`huey+sqlite:///`."""

from unijob.adapter import BackendURL
from unijob_engine.sqlite.engine import SqliteEngine
from unijob_huey.managed import message, work


def from_url(url: BackendURL, prefix: str | None) -> SqliteEngine:
    return SqliteEngine(url, prefix, message.render, work)
