"""Commands on the hot paths, sent straight over one of redis-py's connections.

For each command, redis-py's client checks out a connection, probes it, packs the command piece by piece and records
metrics. That takes several times as long as Redis does.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from redis import VERSION, Redis, ResponseError

from unijob._fork import PerProcess

Command = Sequence[bytes]

_WARM = 0.1  # after a longer rest, the pool looks whether the server has closed the connection
_FOR_A_CONNECTION = () if VERSION >= (5, 3) else ("MULTI",)  # an older pool asks for a command's name


def pack(command: Command) -> bytes:
    return b"*%d\r\n%b" % (len(command), pack_parts(command))


def pack_parts(parts: Sequence[bytes]) -> bytes:
    """A piece of a packed command, for arguments that are sent again and again."""
    return b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in parts])


class RawPipeline:
    def __init__(self, client: Redis) -> None:
        self._pool = client.connection_pool
        self._warm: PerProcess[deque[tuple[Any, float]]] = PerProcess(deque)

    def run(self, packed: list[bytes]) -> Any:
        """Send them at once, and return the last one's reply. It raises the first error."""
        replies = self.replies(packed)
        for reply in replies:
            if isinstance(reply, ResponseError):
                raise reply
        return replies[-1]

    def replies(self, packed: list[bytes]) -> list[Any]:
        """Send them at once, and return each one's reply or `ResponseError`. Nothing is sent twice."""
        warm = self._warm.get()
        connection = self._connection(warm)
        replies = []
        try:
            connection.send_packed_command([b"".join(packed)], check_health=False)
            for _ in packed:
                try:
                    replies.append(connection.read_response())
                except ResponseError as error:
                    replies.append(error)
        except BaseException:
            connection.disconnect()  # replies may be left unread
            self._pool.release(connection)
            raise
        warm.append((connection, time.monotonic()))
        return replies

    def _connection(self, warm: deque[tuple[Any, float]]) -> Any:
        while True:
            try:
                connection, since = warm.pop()
            except IndexError:
                return self._pool.get_connection(*_FOR_A_CONNECTION)
            if time.monotonic() - since < _WARM:
                return connection
            self._pool.release(connection)
