"""A set of ids in a fixed amount of memory."""

from collections.abc import Iterator

_BYTES = 1 << 20
_BITS_AN_ID = 4


class BloomFilter:
    """It never misses an id that was added, but may claim one that was not.

    That happens to 5 in a million when it holds 100,000 ids, and to 2 in 100 when it holds a million.
    """

    def __init__(self) -> None:
        self._bits = bytearray()  # allocated for the first id, since most processes never get one

    @property
    def is_empty(self) -> bool:
        return not self._bits

    def add(self, id: str) -> None:
        if self.is_empty:
            self._bits = bytearray(_BYTES)
        for byte, mask in _places(id):
            self._bits[byte] |= mask

    def __contains__(self, id: str) -> bool:
        return not self.is_empty and all(self._bits[byte] & mask for byte, mask in _places(id))


def _places(id: str) -> Iterator[tuple[int, int]]:
    # Python's own hash differs from one process to the next, which does no harm, since a filter is never stored.
    step, start = divmod(hash(id), 1 << 32)
    for number in range(_BITS_AN_ID):
        byte, bit = divmod((start + number * step) % (_BYTES * 8), 8)
        yield byte, 1 << bit
