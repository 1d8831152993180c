"""Django's private names."""

from typing import Any


def in_a_real_transaction(connection: Any) -> bool:
    """A TestCase's own never commits, and doesn't count."""
    return connection.in_atomic_block and not all(block._from_testcase for block in connection.atomic_blocks)


def set_return_value(result: Any, value: object) -> None:
    object.__setattr__(result, "_return_value", value)
