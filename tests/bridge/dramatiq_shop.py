"""A Dramatiq application as people write them. Only its last lines know of unijob."""

import asyncio
import functools
import json
import os
import signal
import time
from contextvars import ContextVar
from types import SimpleNamespace

import dramatiq
from dramatiq import middleware
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.rate_limits import backends as limiters
from dramatiq.results import Results, backends

import unijob_dramatiq
from unijob_contract import journal

write = journal.write_outside
tenant = ContextVar("tenant", default=None)


class Tenants(dramatiq.Middleware):
    def before_enqueue(self, broker, message, delay):
        message.options["tenant"] = tenant.get()

    def before_process_message(self, broker, message):
        tenant.set(message.options["tenant"])

    def after_process_boot(self, broker):
        write("process_boot")

    def after_worker_shutdown(self, broker, worker):
        write("worker_shutdown")


def make(url, results=None, queue="default", kind=None):
    stack = [
        middleware.AgeLimit(),
        middleware.TimeLimit(interval=50),
        middleware.ShutdownNotifications(),
        middleware.Callbacks(),
        middleware.Pipelines(),
        middleware.Retries(max_retries=0, min_backoff=10, max_backoff=100),
        middleware.CurrentMessage(),
        middleware.AsyncIO(),
        middleware.GroupCallbacks(limiters.RedisBackend(url=results) if results else limiters.StubBackend()),
        Results(backend=backends.RedisBackend(url=results) if results else backends.StubBackend(), store_results=True),
        Tenants(),
    ]
    broker = (kind or (RabbitmqBroker if url.startswith("amqp") else RedisBroker))(url=url, middleware=stack)
    dramatiq.set_broker(broker)
    actor = functools.partial(dramatiq.actor, broker=broker, queue_name=queue)

    @actor
    def add(x, y):
        return x + y

    @actor
    def note(mark):
        write(mark, tenant=tenant.get(), id=middleware.CurrentMessage.get_current_message().message_id)
        return mark

    @actor
    def failed(message, error):
        write("on_failure", error=error["type"], id=message["message_id"])

    @actor(max_retries=2)
    def flaky(failures, gate=None):
        write("flaky", retries=middleware.CurrentMessage.get_current_message().options.get("retries", 0))
        if gate:
            journal.pass_gate()
        if journal.marks().count("flaky") <= failures:
            raise ConnectionError("down")
        return "at last"

    @actor(throws=KeyError, priority=100)
    def picky():
        raise KeyError

    @actor
    async def waits(mark):
        await asyncio.sleep(0)
        note.send(mark)
        return mark

    @actor
    def gated(mark):
        write(mark)
        journal.pass_gate()
        return mark

    @actor
    def dies():
        write("dies")
        os.kill(os.getpid(), signal.SIGKILL)

    @actor
    def spins(mark):
        write(mark)
        try:
            while True:
                time.sleep(0.01)
        except middleware.Shutdown:
            write("notified")

    unijob_dramatiq.bridge(broker)
    return SimpleNamespace(**locals())


if given := os.environ.get("TEST_DRAMATIQ_SHOP"):
    broker = make(**json.loads(given)).broker
