"""What a store provides: records that change atomically and expire, and lines in which jobs wait."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from unijob.errors import StoreError

T = TypeVar("T")

FORMAT = 1


class Store(ABC):
    """Every method may raise `StoreError`."""

    name: str
    _vetted = False

    @abstractmethod
    def peek(self, key: str) -> bytes | None:
        """Read it without making the store first."""

    @abstractmethod
    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        """Write `new`, to last so long, if the record is still `old`."""

    @abstractmethod
    def join(self, line: str, entry: str, data: bytes) -> None:
        """Entries are ASCII and of one length, and a line is in their order. Nothing in a line expires."""

    @abstractmethod
    def heads(self, line: str, most: int) -> list[tuple[str, bytes]]: ...

    @abstractmethod
    def leave(self, line: str, entry: str) -> None: ...

    @abstractmethod
    def in_lines(self) -> int:
        """How many entries all lines have."""

    @abstractmethod
    def destroy(self) -> None:
        """Delete all that is under this store's prefix."""

    def risks(self) -> list[str]:
        self.vet()
        return []

    def read(self, key: str) -> bytes | None:
        self.vet()
        return self.peek(key)

    def change(self, key: str, function: Callable[[bytes | None], tuple[bytes, float, T]]) -> T:
        """`function` gives the new record, its seconds to live, and a value to return. A rival has it called again."""
        while True:
            new, seconds, value = function(old := self.read(key))
            if self._swap(key, old, new, seconds):
                return value

    def vet(self) -> None:
        if not self._vetted:
            self._create()
            if self.peek("format") is None:
                self._swap("format", None, b"%d" % FORMAT, None)
            if (found := self.peek("format")) != b"%d" % FORMAT:
                raise StoreError(
                    f"The store on {self.name} has format {found!r}, and this release reads {FORMAT}; upgrade unijob."
                )
            self._vetted = True

    def _create(self) -> None:  # noqa: B027
        """Make what the store needs on its server."""
