"""How long the dashboard and `unijob failed` take to group and count a whole failed set."""

import time

import amqp

import unijob
from costs import Cost
from unijob._admin.tally import Tally
from unijob._config.settings import settings
from unijob._serialization.parked import Parked

BATCH = 1000


@unijob.job
def nothing(): ...


def costs(bench):
    yield _counting(bench, "SQLite", f"huey+sqlite:///{bench.folder}/failed.db", _park)
    yield _counting(bench, "Redis", f"rq+{bench.redis.url}", _park)
    yield _counting(bench, "RabbitMQ", f"celery+{bench.rabbitmq.url}", _publish)


def _counting(bench, broker, url, fill):
    unijob.configure(url, queue_prefix="counting")
    adapter, failure = settings().adapter, unijob.Failure("ValueError", "it went wrong")
    figures, parked = [], 0
    for size in (bench.size(10_000), bench.size(100_000)):
        while parked < size:
            fill(adapter, [Parked.of(nothing.prepare().envelope(), failure) for _ in range(BATCH)])
            parked += BATCH
        tally, began = Tally(adapter), time.perf_counter()
        tally.read()
        figures.append((f"{size:,} failed jobs", time.perf_counter() - began))
        assert tally.seen == size
    return Cost(f"Counting the failed set, on {broker}", "s", *figures)


def _park(adapter, records):
    for record in records:
        adapter.park(record)


def _publish(adapter, records):
    """Parking them one by one would wait for the disk each time."""
    queue = adapter.topology.failed("default")
    with adapter.pool.acquire(patient=True) as connection:
        adapter.topology.declare_failed(connection, "default")
        connection.publish([(queue, amqp.Message(record.dumps(), delivery_mode=2)) for record in records])
