"""The backends' private names that adapters use or replace."""

import amqp
import huey
import pytest
import rq
from celery import Celery
from celery.worker.request import Request
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from huey.consumer import Consumer
from kombu.transport.redis import Channel


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Consumer, "_set_signal_handlers"),
        (huey.MemoryHuey()._registry, "_registry"),
        (rq.SimpleWorker, "_install_signal_handlers"),
        (rq.SimpleWorker, "_set_connection"),
        (RabbitmqBroker, "_build_queue_arguments"),
        (amqp.transport.SSLTransport, "_wrap_socket"),
        (Channel, "_get_pool"),
        (Request, "_apply_result"),
        (Celery(set_as_current=False).Task, "__trace__"),
        (Celery(set_as_current=False).events.Dispatcher(enabled=False), "_outbound_buffer"),
    ],
)
def test_it_is_still_there(owner, name):
    assert hasattr(owner, name)
