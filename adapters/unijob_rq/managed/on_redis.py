"""`rq+redis://`."""

from functools import partial

from unijob.adapter import BackendURL, Parked, Worker, send_again
from unijob.errors import UnreadableMessage
from unijob_engine.consumer import Delivery
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.loop import serve
from unijob_engine.redis.engine import RedisEngine
from unijob_rq.job import ENVELOPE, PARKED
from unijob_rq.managed.format import RQFormat
from unijob_rq.managed.reporting import RQReporter


def from_url(url: BackendURL, prefix: str | None) -> RedisEngine:
    return RedisEngine(url, prefix, RQFormat, _work)


def _work(engine: RedisEngine, worker: Worker) -> None:
    format = engine.format
    assert isinstance(format, RQFormat)
    serve(LeaseConsumer(engine, worker), partial(_read, engine, format), RQReporter(engine, format, worker.queues))


def _read(engine: RedisEngine, format: RQFormat, delivery: Delivery) -> str | None:
    """Only the envelope is read. An RQ job's other fields can name callbacks to import and URLs to call."""
    if delivery.body is not None:
        return delivery.body.decode()
    id = delivery.item.decode()
    if id.startswith(PARKED):  # somebody has requeued it from the failed registry, with RQ's own tools
        engine.visit_parked(delivery.queue, id.removeprefix(PARKED), partial(_retry, engine))
        return None
    with engine.talking():
        fields = format.fields(delivery.item)
    if not fields:  # its lease ran out, and then its first worker finished it
        return None
    return fields[ENVELOPE.encode()].decode()


def _retry(engine: RedisEngine, parked: Parked) -> bool:
    try:
        send_again(engine, parked.revived())
    except UnreadableMessage:
        return False
    return True
