"""Looking at a broker, and writing to it, behind unijob's back."""

import sqlite3
from contextlib import closing, contextmanager, suppress

import amqp

from support.servers import PASSWORD


def broker(site):
    return site.adapter.url.broker


@contextmanager
def channel(site):
    with amqp.Connection(f"127.0.0.1:{site.server.port}", "tests", PASSWORD, confirm_publish=True) as connection:
        yield connection.channel()


def take_all(channel, queue):
    """Empty a RabbitMQ queue, which need not exist, and return its messages' bodies."""
    bodies = []
    with suppress(amqp.exceptions.NotFound):
        while message := channel.basic_get(queue, no_ack=True):
            bodies.append(bytes(message.body))
    return bodies


def delete_rungs(site):
    """Quorum queues that tests left behind would make each restart of the server slower than the last."""
    namespace = f"unijob.{site.url.partition('+')[0]}.{site.prefix}"
    with channel(site) as raw:
        for name in take_all(raw, f"{namespace}:directory"):
            if b":wait-" in name:
                raw.queue_delete(name.decode())


@contextmanager
def database(site):
    with closing(sqlite3.connect(site.folder / "jobs.db", timeout=30)) as connection, connection:
        yield connection


def put(site, message):
    """Put bytes where the backend keeps a message of the default queue."""
    adapter = site.adapter
    if broker(site) == "sqlite":
        adapter.send([])  # makes the file
        with database(site) as db:
            db.execute(
                "insert into task (queue, data, priority) values (?, ?, 9)", (f"{adapter.namespace}:default", message)
            )
    elif broker(site) == "amqp":
        adapter.declare(["default"])
        with channel(site) as raw:
            raw.basic_publish(amqp.Message(message, priority=9), routing_key=adapter.topology.ready("default"))
    else:
        key, id = adapter.ready_key("default", 0), f"junk{abs(hash(message))}"
        if adapter.url.backend == "rq":
            adapter.client.hset(f"rq:job:{id}", "data", message)
        elif adapter.url.backend == "dramatiq":
            adapter.client.hset(f"{key}.msgs", id, message)
        else:
            id = message
        adapter.client.rpush(key, id)


def everything(site):
    """All that a Redis server or a SQLite file holds, as bytes."""
    if broker(site) == "sqlite":
        with database(site) as db:
            tables = [
                name
                for (name,) in db.execute(
                    "select name from sqlite_master where name like 'unijob%' and type = 'table' or name = 'task'"
                )
            ]
            return repr([db.execute(f"select * from {name}").fetchall() for name in tables]).encode()
    client = site.adapter.client
    read = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": lambda key: sorted(client.smembers(key)),
        b"stream": client.xrange,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"none": str,
    }
    return repr({key: read[client.type(key)](key) for key in sorted(client.scan_iter(count=1000))}).encode()
