"""Keeping a job's event loop from the other greenlets of its thread.

asyncio notes the running loop for the whole thread. Under gevent or eventlet, every other job and task would seem to be
inside that loop, where Django refuses to use its ORM and `asyncio.run` refuses to start.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from unijob._compat import swap_running_loop
from unijob._execute.deadline import is_green


class _Switches:
    """Follows one thread's switches, and gives each greenlet that runs a loop of ours its own note of that."""

    def __init__(self, earlier_tracer: Any) -> None:
        self.loops: dict[object, Any] = {}
        """By greenlet, the loop that it was running when it was switched out."""
        self.others: Any = None
        """What the rest of the greenlets had noted."""
        self._earlier_tracer = earlier_tracer

    def __call__(self, event: str, greenlets: tuple[object, object]) -> None:
        origin, target = greenlets
        if origin in self.loops:
            self.loops[origin] = swap_running_loop(self.others)
        if target in self.loops:
            self.others = swap_running_loop(self.loops[target])
        if self._earlier_tracer:
            self._earlier_tracer(event, greenlets)


_by_thread: WeakKeyDictionary[object, _Switches] = WeakKeyDictionary()
"""A thread is known by its first greenlet, since its id is patched."""


@contextmanager
def loop_kept_to_this_greenlet() -> Iterator[None]:
    """Run an event loop inside this."""
    if not is_green():
        yield
        return
    import greenlet

    current = first = greenlet.getcurrent()
    while first.parent is not None:
        first = first.parent
    if first not in _by_thread:
        _by_thread[first] = _Switches(greenlet.gettrace())
        greenlet.settrace(_by_thread[first])
    switches = _by_thread[first]
    switches.loops[current] = None
    switches.others = swap_running_loop(None)
    try:
        yield
    finally:
        del switches.loops[current]
        swap_running_loop(switches.others)
