"""Redis clients for brokers and the store. They give up in time, never send twice, and follow a failover."""

import re
import weakref
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import redis
from redis.client import Pipeline
from redis.exceptions import OutOfMemoryError, ReadOnlyError

from unijob._adapter.url import BackendURL
from unijob._lua import EVEN_WHEN_FULL
from unijob.errors import ConfigurationError

RUN_COMMANDS = """
local function run(at, last)
    local replies = {}
    while at <= last do
        replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, at + ARGV[at]))
        at = at + 1 + ARGV[at]
    end
    return replies
end
"""
"""A Lua function for the commands that `flatten` has put between two places of ARGV."""

# These would change what replies look like, repeat a send that may have arrived, or wait longer than a send may.
_OURS_TO_SET = {
    "socket_timeout",
    "socket_connect_timeout",
    "decode_responses",
    "encoding",
    "retry",
    "retry_on_error",
    "retry_on_timeout",
}
# A pool adds these to its settings by itself, and they are tied to it.
_DERIVED = ("orig_", "maint_", "himport_")


def connect(url: BackendURL, scheme: str, connect_timeout: float, timeout: float) -> redis.Redis:
    """A client for the URL. It opens its connections when first used, and anew after a fork."""
    location = url.location.partition("?")[0]
    query = dict(url.query)
    has_database = re.fullmatch(r"(/[0-9]*/?)?", url.path)
    is_a_file = not url.host and not has_database  # as in redis:///run/redis.sock
    if scheme in ("unix", "redis+socket") or is_a_file:
        if has_database:
            raise ConfigurationError(f"{url} names no socket; write it as {url.scheme}:///run/redis.sock?db=0")
        scheme = "unix"
        if "virtual_host" in query:  # Celery's word
            query["db"] = query.pop("virtual_host")
    elif not has_database:
        raise ConfigurationError(f"{url} has no database number as its path; write it as {url.scheme}://host:6379/0")
    if refused := _OURS_TO_SET & query.keys():
        raise ConfigurationError(f"{url}: unijob sets {', '.join(sorted(refused))} itself; remove it from the URL.")
    if "ssl_cert_reqs" in query:  # Celery's documents write CERT_REQUIRED
        query["ssl_cert_reqs"] = query["ssl_cert_reqs"].lower().removeprefix("cert_")
    try:
        pool = redis.ConnectionPool.from_url(f"{scheme}://{location}?{urlencode(query)}")
        client = copy_of(redis.Redis(connection_pool=pool), connect_timeout, timeout)
        client.connection_pool.make_connection()  # finds a misspelt option, without connecting
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigurationError(f"{url} has an option that redis-py rejects: {url.scrub(str(error))}") from None
    return client


def copy_of(client: redis.Redis, connect_timeout: float, timeout: float) -> redis.Redis:
    """A client for the same server, on connections of its own."""
    theirs = client.connection_pool
    if type(theirs) not in (redis.ConnectionPool, redis.BlockingConnectionPool):
        return client  # Sentinel's pool cannot be copied, and follows a failover by itself
    settings = {
        name: value
        for name, value in theirs.connection_kwargs.items()
        if name not in _OURS_TO_SET and not name.startswith(_DERIVED)
    }
    settings |= {"socket_timeout": timeout, "socket_connect_timeout": connect_timeout}
    if "path" not in settings:
        settings.setdefault("socket_keepalive", True)
    base: Any = theirs.connection_class

    class Connection(base):  # type: ignore[misc]
        def read_response(self, *args: Any, **kwargs: Any) -> Any:
            """After a failover, the old primary stays up as a replica. Only a new connection finds the new one."""
            try:
                return super().read_response(*args, **kwargs)
            except redis.ResponseError as error:
                if not is_read_only(error):
                    raise
                self.disconnect()
                if pool := owner():
                    pool.disconnect(inuse_connections=False)
                raise redis.ConnectionError("READONLY: the server is a replica") from error

    ours = redis.ConnectionPool(Connection, max_connections=2**31, **settings)
    owner = weakref.ref(ours)  # a circle would keep the sockets open until a garbage collection
    return redis.Redis(connection_pool=ours)


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, ReadOnlyError) or "READONLY" in str(error)  # in a script, Redis 6 gives it as ERR


def flatten(commands: Sequence[Sequence[Any]]) -> list[Any]:
    """Commands as a script's arguments, each after its length."""
    return [part for command in commands for part in (len(command), *command)]


class DrainingRedis(redis.Redis):
    """A client whose writes also succeed above `maxmemory`, for the work on jobs that were accepted earlier.

    A full Redis refuses every transaction, and could never be drained. Only new jobs are to be refused.
    """

    def execute_command(self, *command: Any, **options: Any) -> Any:
        try:
            return super().execute_command(*command, **options)  # type: ignore[no-untyped-call]
        except OutOfMemoryError:
            if command[0] in ("EVAL", "EVALSHA"):  # a script cannot run another
                raise
            return _run_when_full(self, [command])[0]

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        return _DrainingPipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class _DrainingPipeline(Pipeline):
    def execute(self, raise_on_error: bool = True) -> list[Any]:
        commands = [command for command, _ in self.command_stack]
        # The attribute hides a method of the same name, which is all that a type checker sees.
        atomic = vars(self)["transaction"] or self.explicit_transaction
        try:
            return super().execute(raise_on_error)
        except OutOfMemoryError:
            if not atomic:  # some of them may have run
                raise
            return _run_when_full(redis.Redis(connection_pool=self.connection_pool), commands)


def _run_when_full(client: redis.Redis, commands: Sequence[Sequence[Any]]) -> list[Any]:
    script, first_key = f"{EVEN_WHEN_FULL} {RUN_COMMANDS} return run(1, #ARGV)", commands[0][1]
    replies: Any = client.eval(script, 1, first_key, *flatten(commands))
    return list(replies)
