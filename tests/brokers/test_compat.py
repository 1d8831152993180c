"""What each private name in a `compat.py` does. Those that need a running worker are tested with one:

`RequestWithoutHostsLimits` and `trace_anew` in attached/test_hosts.py and moving/test_native.py, `stop_flag_of` by the
contract's graceful stop, and py-amqp's TLS context by a Dramatiq host's TLS settings.
"""

import huey
import redis
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from kombu import Connection
from rq.job import Job

from unijob_celery.compat import redis_transport_like
from unijob_dramatiq.compat import queue_arguments
from unijob_huey.compat import replace_task, stop_flag_of
from unijob_rq.compat import look_up_functions_with


def test_a_replaced_huey_task_gets_the_old_ones_messages():
    app = huey.MemoryHuey()
    app.task(name="old")(lambda: None)()
    replace_task(app, f"{__name__}.old", new := type("New", (huey.api.Task,), {}))
    assert type(app.dequeue()) is new


def test_hueys_stop_flag_is_its_consumers_and_a_missing_one_is_logged(caplog):
    stopping = stop_flag_of(app := huey.MemoryHuey())
    huey.consumer.Consumer(app)._create_worker().initialize()
    assert "will not learn of its stop" in caplog.text
    consumer = app.create_consumer()
    assert not stopping()
    consumer.stop()
    assert stopping()


def test_rq_asks_us_for_a_jobs_function_first(monkeypatch):
    monkeypatch.setattr(Job, "func", Job.func)
    look_up_functions_with(lambda job: job.func_name == "ours" and print)
    assert [Job.create(name, connection=redis.Redis()).func for name in ("ours", "builtins.len")] == [print, len]


def test_dramatiqs_queue_arguments():
    assert queue_arguments(RabbitmqBroker(max_priority=9), "a").items() >= {"x-max-priority": 9}.items()


def test_kombu_connects_with_our_pools_settings(server):
    pool = redis.ConnectionPool.from_url(server("redis").url, client_name="ours")
    with Connection("unused.invalid", transport=redis_transport_like(pool)) as connection:
        assert connection.default_channel.client.client_getname() == "ours"
