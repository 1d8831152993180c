"""Finding a job's records in a queue's failed hash, without reading the hash.

A field there is a time and then the job's id. The index is a sorted set of the id, a space and the field. Releases up
to 0.3.0 keep no index, so one whose size is not that of its hash is rebuilt.
"""

from collections.abc import Sequence
from typing import Any

from unijob._lua import EVEN_WHEN_FULL
from unijob_engine.parking import ID_AT

# KEYS: the hash and its index. ARGV: a cursor. Each does one page, and returns the next cursor.
_ADD_MISSING = f"""{EVEN_WHEN_FULL}
local cursor, found = unpack(redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', 1000))
for n = 1, #found, 2 do redis.call('ZADD', KEYS[2], 0, string.sub(found[n], {ID_AT + 1}) .. ' ' .. found[n]) end
return cursor
"""
_REMOVE_STALE = """
local cursor, found = unpack(redis.call('ZSCAN', KEYS[2], ARGV[1], 'COUNT', 1000))
for n = 1, #found, 2 do
    local field = string.match(found[n], ' (.*)')
    if not field or redis.call('HEXISTS', KEYS[1], field) == 0 then redis.call('ZREM', KEYS[2], found[n]) end
end
return cursor
"""


def index_of(failed: str) -> str:
    return f"{failed}-ids"


def add(pipe: Any, failed: str, field: str) -> None:
    pipe.zadd(index_of(failed), {_member(field): 0})


def remove(pipe: Any, failed: str, field: str) -> None:
    pipe.zrem(index_of(failed), _member(field))


def find(client: Any, hashes: Sequence[str], id: str) -> list[list[str]]:
    """For each of the hashes, the fields of that job, oldest first."""
    bounds = f"[{id} ", f"({id}!"  # "!" follows the space
    with client.pipeline() as pipe:
        for failed in hashes:
            pipe.hlen(failed).zcard(index_of(failed)).zrangebylex(index_of(failed), *bounds)
        replies = pipe.execute()
    found = []
    for place, failed in enumerate(hashes):
        records, indexed, members = replies[3 * place : 3 * place + 3]
        if records != indexed:
            _rebuild(client, failed)
            members = client.zrangebylex(index_of(failed), *bounds)
        found.append([member.decode().partition(" ")[2] for member in members])
    return found


def _member(field: str) -> str:
    return f"{field[ID_AT:]} {field}"


def _rebuild(client: Any, failed: str) -> None:
    for script in (_REMOVE_STALE, _ADD_MISSING):
        cursor = client.eval(script, 2, failed, index_of(failed), 0)
        while cursor != b"0":
            cursor = client.eval(script, 2, failed, index_of(failed), cursor)
