"""Python's private names."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any


def at_exit_before_executors(function: Callable[[], None]) -> None:
    """`atexit` would be too late: by then the executors that async jobs use have shut down."""
    import_module("concurrent.futures.thread")  # these hooks run last to first, so theirs has to be there already
    threading._register_atexit(function)  # type: ignore[attr-defined]


def off_the_loop(function: Callable[..., Any], *args: object) -> Any:
    """Call plain code as if no loop ran. This one has only the job to serve, but Django's ORM would refuse."""
    loop = swap_running_loop(None)
    try:
        return function(*args)
    finally:
        swap_running_loop(loop)


def swap_running_loop(loop: Any) -> Any:
    """Change what asyncio takes for this thread's running loop, and return what it was."""
    import asyncio

    earlier = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    return earlier
