"""Django's and asgiref's private names."""

import threading
from typing import Any

from asgiref.sync import AsyncToSync


def in_a_real_transaction(connection: Any) -> bool:
    """A TestCase's own never commits, and doesn't count."""
    return connection.in_atomic_block and not all(block._from_testcase for block in connection.atomic_blocks)


def set_return_value(result: Any, value: object) -> None:
    object.__setattr__(result, "_return_value", value)


def waiting_thread() -> threading.Thread | None:
    """The thread that is waiting in `async_to_sync` for this coroutine, unless the coroutine has outlived that call."""
    executor: Any = getattr(AsyncToSync.executors, "current", None)
    return None if getattr(executor, "_broken", True) else executor._work_thread
