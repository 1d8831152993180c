"""`huey+sqlite:///`."""

from unijob.adapter import BackendURL, Worker
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.loop import serve
from unijob_engine.sqlite.engine import SqliteEngine
from unijob_huey.managed import message


def from_url(url: BackendURL, prefix: str | None) -> SqliteEngine:
    return SqliteEngine(url, prefix, message.render, _work)


def _work(engine: SqliteEngine, worker: Worker) -> None:
    serve(LeaseConsumer(engine, worker), message.read)
