"""What cancels and refused flows cost at ten times the usual size."""

import gc
import tracemalloc
from contextlib import suppress

import unijob
from costs import Cost
from support.servers import free_port
from unijob._config.settings import settings
from unijob._features.cancel.requests import Requests
from unijob._serialization.envelope import new_id
from unijob._serialization.parked import Parked

CANCELS = 20


@unijob.job
def nothing(text=""): ...


def costs(bench):
    sizes = bench.size(10_000), bench.size(100_000)
    yield _one_cancel_on_redis(bench, sizes)
    yield _one_cancel_on_rabbitmq(bench)
    yield _memory_of_cancels(bench, sizes)
    yield _refused_flows(bench)


def _one_cancel_on_redis(bench, sizes):
    unijob.configure(f"rq+{bench.redis.url}", queue_prefix="parked")
    figures, parked = [], 0
    with bench.redis.client() as client:
        for size in sizes:
            _park(size - parked)
            parked = size
            unijob.cancel(new_id())  # the first one connects
            client.config_resetstat()
            for _ in range(CANCELS):
                unijob.cancel(new_id())
            spent = sum(each["usec"] for each in client.info("commandstats").values())
            figures.append((f"beside {size:,} parked jobs", spent / CANCELS))
    return Cost("One cancel, on Redis", "µs of Redis", *figures)


def _one_cancel_on_rabbitmq(bench):
    """Each record takes a confirmed publish, so the sizes are smaller. Reading any would show in the count."""
    unijob.configure(f"celery+{bench.rabbitmq.url}", store=bench.redis.url, queue_prefix="rabbitmq")
    figures, parked, loads = [], 0, Parked.loads
    for size in (bench.size(200), bench.size(2000)):
        _park(size - parked)
        parked, read = size, []
        Parked.loads = lambda *given, read=read: read.append(1) or loads(*given)
        try:
            unijob.cancel(new_id())
        finally:
            Parked.loads = staticmethod(loads)
        figures.append((f"beside {size:,} parked jobs", len(read)))
    return Cost("One cancel, on RabbitMQ", "parked jobs read", *figures)


def _memory_of_cancels(bench, sizes):
    unijob.configure(f"rq+{bench.redis.url}", queue_prefix="cancels")
    store, figures, cancelled = settings().opened_store, [], 0
    for size in sizes:
        Requests(store).add([new_id() for _ in range(size - cancelled)])
        cancelled = size
        tracemalloc.start()
        view = Requests(store).fresh()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert view.known
        figures.append((f"after {size:,}", held / 1e6))
    return Cost("Cancels of ended jobs", "MB in a worker", *figures)


def _refused_flows(bench):
    """Nothing listens on the broker's port, so each flow is stored and then refused."""
    unijob.configure(f"rq+redis://127.0.0.1:{free_port()}", store=bench.redis.url, queue_prefix="refused")
    flow = unijob.group(nothing.prepare("x" * 1000) for _ in range(bench.size(1000)))
    figures, refused = [], 0
    with bench.redis.client() as client:
        for count in (1, 10):
            while refused < count:
                with suppress(unijob.EnqueueError):
                    flow.enqueue()
                refused += 1
            keys = client.scan_iter("unijob-store.refused:*", count=10_000)
            figures.append((f"after {count}", sum(client.memory_usage(key) for key in keys) / 1e3))
    return Cost("Refused flows", "kB in the store", *figures)


def _park(count):
    adapter, failure = settings().adapter, unijob.Failure("ValueError", "it went wrong")
    for _ in range(count):
        adapter.park(Parked.of(nothing.prepare().envelope(), failure))
