"""What each broker takes in bulk from a bare client, in messages a second."""

import sqlite3
import time
from contextlib import closing

import amqp

from support.servers import PASSWORD

COUNT = 10_000
MESSAGE = b"x" * 300


def of_redis(server):
    with server.client().pipeline(transaction=False) as pipe:
        began = time.perf_counter()
        for _ in range(COUNT):
            pipe.lpush("ceiling", MESSAGE)
        pipe.execute()
    return COUNT / (time.perf_counter() - began)


def of_rabbitmq(server):
    with amqp.Connection(f"127.0.0.1:{server.port}", "tests", PASSWORD) as connection:
        channel = connection.channel()
        channel.queue_declare("ceiling", durable=True, auto_delete=False)
        channel.tx_select()
        began = time.perf_counter()
        for _ in range(COUNT):
            channel.basic_publish(amqp.Message(MESSAGE, delivery_mode=2), routing_key="ceiling")
        channel.tx_commit()
        took = time.perf_counter() - began
        channel.queue_delete("ceiling")
    return COUNT / took


def of_sqlite(file):
    with closing(sqlite3.connect(file)) as db:
        db.executescript("pragma journal_mode = wal; create table if not exists ceiling (id integer primary key, data)")
        began = time.perf_counter()
        with db:
            db.executemany("insert into ceiling (data) values (?)", [(MESSAGE,)] * COUNT)
        return COUNT / (time.perf_counter() - began)


def of_consuming(server, held):
    """A consumer that only acknowledges, with so many messages in hand at the most."""
    with amqp.Connection(f"127.0.0.1:{server.port}", "tests", PASSWORD) as connection:
        channel, taken = connection.channel(), []
        channel.queue_declare("ceiling", durable=True, auto_delete=False, arguments={"x-max-priority": 10})
        channel.tx_select()
        for _ in range(COUNT):
            channel.basic_publish(amqp.Message(MESSAGE, delivery_mode=2, priority=4), routing_key="ceiling")
        channel.tx_commit()
        consuming = connection.channel()
        consuming.basic_qos(0, held, False)  # for this consumer alone, as a worker of one queue has it
        began = time.perf_counter()
        consuming.basic_consume("ceiling", callback=lambda each: taken.append(consuming.basic_ack(each.delivery_tag)))
        while len(taken) < COUNT:
            connection.drain_events()
        took = time.perf_counter() - began
        consuming.close()
        channel.queue_delete("ceiling")
    return COUNT / took
