"""Dramatiq's own rate limiter and groups, and its timers. It has no cancel."""

import os

import dramatiq
from dramatiq.middleware import GroupCallbacks, TimeLimit
from dramatiq.rate_limits import WindowRateLimiter
from dramatiq.rate_limits.backends import RedisBackend

from hosts import queue_name
from hosts.dramatiq_host import actors, broker, given, on_redis
from unijob._matrix import actions
from unijob._matrix.subject import OptionRefused

_IDLE_COMMANDS = 2 / 0.75  # a second: a queue and its delay queue are each polled every 0.5 to 1 s

_time_limit = next(each for each in broker.middleware if isinstance(each, TimeLimit))
_LIMIT = _time_limit.time_limit / 1000
if given["probe"] == "default_limit":
    _time_limit.time_limit = 1000
if "dramatiq_prom_port" in os.environ:
    from dramatiq.middleware.prometheus import Prometheus

    broker.add_middleware(Prometheus())
if backend := given.get("beside") and RedisBackend(url=given["redis"]):
    broker.add_middleware(GroupCallbacks(backend))


@dramatiq.actor(queue_name=queue_name("default"), max_retries=1000, min_backoff=100, max_backoff=200)
def rated(action, mark):
    with WindowRateLimiter(backend, "rated", limit=actions.RATE).acquire():
        actions.perform(action, mark)


def send_rated(order):
    if not backend:
        raise OptionRefused("a rate limiter needs a backend")
    rated.send(order.action, order.mark)


def send_flow():
    actor = actors["default", None]
    members = dramatiq.group([actor.message("a second", "member") for _ in range(2)])
    members.add_completion_callback(actor.message("note", "last"))
    try:
        members.run()
    except RuntimeError as error:
        raise OptionRefused(str(error).partition("!")[0]) from None


def timer():
    if not on_redis:
        return None
    seconds = broker.heartbeat_timeout / 1000 + 1e6 / broker.maintenance_chance / _IDLE_COMMANDS
    return {"seconds": round(seconds), "setting": "maintenance_chance", "then": "Back"}


def default_limit():
    return _LIMIT
