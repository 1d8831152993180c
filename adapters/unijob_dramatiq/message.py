"""An envelope as a Dramatiq message, and back. A host's `dramatiq.set_encoder` has no say in it."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
from dramatiq import Message, MessageProxy
from redis import Redis
from redis.client import Pipeline

from unijob.adapter import Envelope
from unijob_brokers.redis.shelf import Entry
from unijob_brokers.ticket import Ticket


class _Sent(msgspec.Struct):
    actor_name: str
    message_id: str
    message_timestamp: int
    args: tuple[str]


_decode = msgspec.json.Decoder(_Sent).decode


def render(envelope: Envelope, queue_name: str, options: dict[str, Any]) -> bytes:
    message: Message[None] = Message(queue_name, envelope.job, (envelope.dumps(),), {}, options, envelope.id)
    return msgspec.json.encode(message.asdict())


def push_to_redis(pipe: Pipeline, key: str, encode: Callable[[dict[str, Any]], bytes]) -> None:
    """Dramatiq keeps ids in the list, and bodies in a hash beside it. `encode` gets the message's options."""
    id = os.urandom(16).hex()
    pipe.hset(f"{key}.msgs", mapping={id: encode({"redis_message_id": id})})
    pipe.rpush(key, id)


def bodies(client: Redis, key: str, entries: list[Entry]) -> list[Any]:
    """None for one that a worker has finished."""
    return list(client.hmget(f"{key}.msgs", [id for id, _ in entries])) if entries else []


def forget_on_redis(key: str, pipe: Pipeline, id: Any) -> None:
    pipe.hdel(f"{key}.msgs", id)


def read(data: bytes, queue: str, ticket_for: Callable[[str], Ticket]) -> MessageProxy:
    sent = _decode(data)
    ticket = ticket_for(sent.args[0])
    return MessageProxy(Message(queue, sent.actor_name, (ticket,), {}, {}, sent.message_id, sent.message_timestamp))


def ticket_of(message: MessageProxy) -> Ticket:
    ticket: Ticket = message.args[0]
    return ticket
