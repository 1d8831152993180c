from datetime import timedelta

from redis import Redis
from rq import Queue, Retry

from hosts import BIN, attach, load_features, settings
from unijob._config.settings import settings as unijob_settings
from unijob._matrix import actions
from unijob_rq import RQAdapter

given = settings()
REDIS_URL = given["broker"]
connection = Redis.from_url(REDIS_URL)

attach(lambda: RQAdapter(connection, **given.get("adapter", {})))


def send(order):
    queue = Queue(order.queue, connection=connection)
    call = (actions.perform_async if order.coroutine else actions.perform, order.action, order.mark)
    options = {"job_timeout": order.timeout, "retry": order.attempts and Retry(order.attempts - 1)}
    if order.delay:
        return queue.enqueue_in(timedelta(seconds=order.delay), *call, **options)
    return queue.enqueue(*call, **options)


def command(queues):
    if given.get("adapter", {}).get("priorities"):
        queues = unijob_settings().adapter.worker_command(queues).partition('"$REDIS_URL" ')[2].split()
    return [BIN / "rq", "worker", "--config", __name__, *given.get("flags", []), *queues]


def remains():
    queue = Queue("default", connection=connection)
    failed = connection.zcard(queue.failed_job_registry.key)
    # A job's hash outlives a pop that lost it, so only what RQ would find again counts.
    lists, sets = [queue.key, queue.intermediate_queue_key], [queue.started_job_registry, queue.scheduled_job_registry]
    return sum(map(connection.llen, lists)) + sum(connection.zcard(each.key) for each in sets), failed


load_features(__name__)
