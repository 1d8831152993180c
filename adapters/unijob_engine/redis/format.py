"""What the engine needs to know of a backend on Redis."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from redis import Redis

from unijob._raw_pipeline import Command
from unijob.adapter import Envelope, Parked, envelope_in


class RedisFormat(ABC):
    front: Literal["L", "R"]
    """The end of its lists that the backend pops."""

    body_size = "0"
    """A Lua expression for the bytes that the backend stores of `item` outside the list `key`."""

    body = "false"
    """A Lua expression for what a worker reads of `item` outside the list `key`. It comes as `Delivery.body`."""

    def __init__(self, namespace: str, client: Redis) -> None:
        self.namespace, self.client = namespace, client

    @abstractmethod
    def ready_key(self, queue: str, priority: int) -> str:
        """From priority 1 on, the keys differ only in their last character, which is the priority."""

    @abstractmethod
    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> Sequence[Command]:
        """The commands that enqueue them on that list, as the backend would."""

    def payloads(self, key: str, items: list[bytes]) -> Sequence[str | bytes | None]:
        """The envelope of each, or the message where it has none. None is one that is gone."""
        return [envelope_in(item) or item for item in items]

    def message(self, key: str, item: bytes) -> bytes:
        """Everything that the backend stores of an item, for parking it as unreadable."""
        return item

    def deletes(self, key: str, item: bytes) -> Sequence[Command]:
        """The commands that delete what the backend stores of an item outside its list."""
        return ()

    def on_park(self, pipe: Any, field: str, parked: Parked) -> None:
        """Add the commands that show a parked job in the backend's monitoring."""

    def on_unpark(self, pipe: Any, field: str, parked: Parked) -> None:
        """Add the commands that undo `on_park`."""

    def destroy(self) -> None:
        """Delete what was written for the backend's monitors in the namespace."""
