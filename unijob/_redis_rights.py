"""Trying what a worker needs of a Redis server, for `unijob check`. None of it changes a key."""

from collections.abc import Sequence
from typing import Any

from redis import ResponseError

_SHOWN = 5

# Each with arguments that Redis accepts, where KEY stands for a key that is not in use.
_COMMANDS = (
    "TIME", "SCAN 0", "SCRIPT LOAD return", "EVALSHA 0 0", "EXISTS KEY", "RENAMENX KEY KEY", "GET KEY", "SET KEY 0",
    "SADD KEY 0", "SMEMBERS KEY", "LPUSH KEY 0", "RPUSH KEY 0", "LPOP KEY", "RPOP KEY", "LLEN KEY",
    "HSET KEY 0 0", "HGET KEY 0", "HDEL KEY 0", "HLEN KEY", "HINCRBY KEY 0 0", "HSCAN KEY 0",
    "ZADD KEY 0 0", "ZREM KEY 0", "ZCARD KEY", "ZCOUNT KEY 0 0", "ZSCORE KEY 0", "ZRANGE KEY 0 0",
    "ZRANGEBYLEX KEY - +", "ZREMRANGEBYLEX KEY - +", "ZREVRANGEBYSCORE KEY 0 0", "BZPOPMIN KEY 0.01",
    "UNLINK KEY", "DEL KEY",
)  # fmt: skip


def missing_rights(client: Any, keys: Sequence[str]) -> list[str]:
    """A sentence for each thing that the server refuses. `keys` has one of each kind that a worker uses."""
    if commands := _refused_commands(client, f"{keys[0]}:check"):
        return [f"A worker needs the commands {_some(commands)}, which Redis does not let this user run. Allow them."]

    # Redis runs a script only for a user who may read and write each key that it declares.
    replies = _replies(client, [["EVAL", "return 0", 1, key] for key in keys])
    if refused := [key for key, reply in zip(keys, replies, strict=True) if isinstance(reply, ResponseError)]:
        return [f"A worker needs the keys {_some(refused)}, which Redis does not let this user write. Allow them."]

    together, undeclared = _replies(
        client, [["EXISTS", *keys], ["EVAL", "return redis.call('EXISTS', ARGV[1])", 0, keys[0]]]
    )
    way_out = "unijob needs a single server, without sharding."
    if isinstance(together, ResponseError):
        return [f"The server refuses a command whose keys are in several slots ({together}). {way_out}"]
    if isinstance(undeclared, ResponseError):
        return [
            f"The server refuses a script that uses a key which it has not declared ({undeclared}). {way_out} "
            "Dragonfly needs --default_lua_flags=allow-undeclared-keys."
        ]
    return []


def _refused_commands(client: Any, spare_key: str) -> list[str]:
    """Redis checks a command as it joins a transaction. A GET without a key spoils this one, so that none runs."""
    tried = [[spare_key if word == "KEY" else word for word in command.split()] for command in _COMMANDS]
    commands: list[list[Any]] = [["MULTI"], ["GET"], ["EVAL", "return 0", 0], *tried, ["EXEC"]]
    return [
        command[0]
        for command, reply in zip(commands, _replies(client, commands), strict=True)
        if isinstance(reply, ResponseError) and ("to run" in str(reply) or "unknown command" in str(reply))
    ]


def _replies(client: Any, commands: list[list[Any]]) -> list[Any]:
    with client.pipeline(transaction=False) as pipe:
        for name, *arguments in commands:
            pipe.execute_command(name.encode(), *arguments)  # as bytes, so that redis-py leaves the reply as it is
        return list(pipe.execute(raise_on_error=False))


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    if len(names) > _SHOWN:
        return f"{shown} and {len(names) - _SHOWN} more"
    return shown
