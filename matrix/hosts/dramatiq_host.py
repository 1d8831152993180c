import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO

from hosts import BIN, attach, load_features, queue_name, settings
from unijob._matrix import actions
from unijob_dramatiq import DramatiqAdapter

given = settings()
on_redis = given["broker"].startswith("redis")
options = given.get("options", {})

if on_redis:
    short = {"heartbeat_timeout": 3000, "maintenance_chance": 100_000} if given.get("short_redelivery") else {}
    broker = RedisBroker(url=given["broker"], **short, **options)
else:
    broker = RabbitmqBroker(url=given["broker"], **options)
if given.get("asyncio"):
    broker.add_middleware(AsyncIO())
dramatiq.set_broker(broker)

# A priority and a queue belong to an actor, so there is one for each pair.
actors = {
    (queue, priority): dramatiq.actor(
        actions.perform, actor_name=f"perform.{queue}.{priority}", queue_name=queue_name(queue), priority=priority or 0
    )
    for queue in ("default", "other")
    for priority in (None, *range(10))
}
coroutine = dramatiq.actor(actions.perform_async, queue_name=queue_name("default"))

attach(lambda: DramatiqAdapter(broker, **given.get("adapter", {})))


def send(order):
    chosen = {"delay": order.delay and round(order.delay * 1000)}
    if order.priority is not None and not on_redis:
        chosen["broker_priority"] = 9 - order.priority
    if order.timeout:
        chosen |= {"time_limit": order.timeout * 1000, "max_retries": 0}
    if order.attempts:
        chosen |= {"max_retries": order.attempts - 1, "min_backoff": 1, "max_backoff": 10}
    actor = coroutine if order.coroutine else actors[order.queue, order.priority]
    actor.send_with_options(args=(order.action, order.mark), **chosen)


def command(queues, concurrency=1):
    sizes = ["--processes", "1", "--threads", str(max(concurrency, actions.threads()))]
    return [BIN / "dramatiq", __name__, *sizes, "-Q", *map(queue_name, queues)]


def remains():
    name = queue_name("default")
    if on_redis:
        ready, delayed, dead = (broker.client.hlen(f"dramatiq:{name}{kind}.msgs") for kind in ("", ".DQ", ".XQ"))
    else:
        ready, delayed, dead = broker.get_queue_message_counts(name)
    return ready + delayed, dead


load_features(__name__)
