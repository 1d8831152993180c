"""An envelope as a Dramatiq message, and back. A host's `dramatiq.set_encoder` has no say in it."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from unijob.adapter import Envelope

BODY_SIZE = "redis.call('HSTRLEN', key .. '.msgs', item)"


class _JobMessage(msgspec.Struct):
    actor_name: str
    message_id: str
    message_timestamp: int
    args: tuple[str]


read = msgspec.json.Decoder(_JobMessage).decode


def render(envelope: Envelope, queue_name: str, options: dict[str, Any]) -> bytes:
    fields = {
        "queue_name": queue_name,
        "actor_name": envelope.job,
        "args": (envelope.dumps(),),
        "kwargs": {},
        "options": options,
        "message_id": envelope.id,
        "message_timestamp": time.time_ns() // 1_000_000,
    }
    return msgspec.json.encode(fields)


def pushes(
    key: str, envelopes: Sequence[Envelope], encode: Callable[[Envelope, dict[str, Any]], bytes]
) -> list[list[bytes]]:
    """Give the commands that put jobs on a queue. `encode` gets each job with its message's options.

    Dramatiq keeps ids in the list, and bodies in a hash beside it.
    """
    store = [b"HSET", f"{key}.msgs".encode()]
    push = [b"RPUSH", key.encode()]
    for envelope in envelopes:
        id = os.urandom(16).hex()
        store += id.encode(), encode(envelope, {"redis_message_id": id})
        push.append(id.encode())
    return [store, push]


def bodies(client: Any, key: str, ids: list[bytes]) -> list[Any]:
    """Give the messages that have these ids, with None for one that a worker has finished."""
    return list(client.hmget(f"{key}.msgs", ids)) if ids else []
