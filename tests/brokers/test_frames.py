"""The worker's own reading of RabbitMQ's deliveries, held against py-amqp's."""

import amqp
import pytest

from unijob_contract.waiting import wait_for
from unijob_engine.rabbitmq import frames
from unijob_engine.rabbitmq.connection import Connection
from unijob_engine.rabbitmq.topology import sizes

PROPERTIES = {"application_headers": {"tenant": "Zoë", "count": 3}, "content_type": "application/json", "priority": 4}


class Listener:
    """A consumer on a queue of its own, which notes who has read each message."""

    def __init__(self, site):
        self.site = site
        site.adapter.declare(["default"])
        self.queue = site.adapter.topology.ready("default")
        self.connection = Connection(site.adapter.address, heartbeat=600)
        self.connection.open()
        self.connection.channel.auto_decode = False
        self.connection.channel.basic_consume(self.queue, callback=self.by_py_amqp)
        self.messages, self.readers = [], []

    def by_py_amqp(self, message):
        self.messages.append(frames.Received.of(message))
        self.readers.append("py-amqp")

    def by_us(self, message):
        self.messages.append(message)
        self.readers.append("ours")

    def send(self, *bodies):
        with self.site.adapter.pool.acquire() as connection:
            connection.publish([(self.queue, amqp.Message(body, **PROPERTIES)) for body in bodies])

    def receive(self, *bodies):
        expected = len(self.messages) + len(bodies)
        self.send(*bodies)
        wait_for(lambda: self.connection.read_all(self.by_us) or len(self.messages) == expected)


@pytest.fixture
def listener(make_site):
    listening = Listener(make_site("dramatiq+amqp"))
    yield listening
    listening.connection.close(patience=1)


def test_messages_of_any_size_arrive_whole_and_in_order_and_only_the_acknowledged_ones_go(listener):
    bodies = [b"first", b"", b"\xce" * 300, b"x" * 40_000, b"y" * 300_000, b"last"]
    listener.receive(*bodies)

    assert [each.body for each in listener.messages] == bodies
    assert set(listener.readers) == {"ours", "py-amqp"}
    for tag, message in enumerate(listener.messages, 1):
        assert message.delivery_tag == tag
        assert not message.redelivered
        assert message.header("missing") is None
        assert message.header("count") == 3
        assert message.properties == PROPERTIES

    listener.connection.ack(3)
    listener.connection.close(patience=5)
    again = Listener(listener.site)
    wait_for(lambda: again.connection.read_all(again.by_us) or len(again.messages) == 5)
    assert [each.body for each in again.messages] == bodies[:2] + bodies[3:]
    assert all(each.redelivered for each in again.messages)
    again.connection.ack(1)
    again.connection.close(patience=5)
    with listener.site.adapter.pool.acquire() as connection:
        wait_for(lambda: sizes(connection, [listener.queue])[listener.queue] == 4)


def test_a_delivery_is_read_only_when_all_of_it_is_there(listener):
    channel, transport = listener.connection.channel, listener.connection._transport
    listener.send(b"whole")
    wait_for(lambda: transport.fill() or transport.unread.endswith(b"whole\xce"))
    heartbeat = b"\x08\0\0\0\0\0\0\xce"
    data = transport.unread

    message, end = frames.delivery_in(data + heartbeat, channel)
    assert (message.body, end) == (b"whole", len(data))
    assert not any(frames.delivery_in(data[:cut], channel) for cut in range(len(data)))
    assert frames.delivery_in(heartbeat + data, channel) is None


def test_deliveries_count_as_heartbeats(listener):
    """RabbitMQ sends none of its own while it has messages to send."""
    py_amqp = listener.connection._connection
    listener.connection.beat()
    before = py_amqp.last_heartbeat_received
    listener.receive(b"busy")
    listener.connection.beat()

    assert listener.readers == ["ours"]
    assert py_amqp.last_heartbeat_received > before
