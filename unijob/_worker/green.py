"""Keeping gevent out of the worker's main process, which runs no job code and needs real threads.

Job processes load the application too, and there its `monkey.patch_all()` takes effect.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from unijob._execute.deadline import is_green
from unijob.errors import ConfigurationError


@contextmanager
def unpatched() -> Iterator[None]:
    """Load the application inside this."""
    watcher = _Watcher()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
    if is_green():
        raise ConfigurationError(
            "The worker needs real threads, and gevent or eventlet has patched them. Patch with gevent, in a module "
            "that -A loads, or leave the patch out of the worker."
        )


class _Watcher:
    """It waits for gevent to be imported, since importing it takes a tenth of a second."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "gevent.events":
            import_module("zope.event").subscribers.append(_veto)


def _veto(event: object) -> None:
    """gevent announces each patch, and leaves it out if a subscriber raises this."""
    events = sys.modules["gevent.events"]
    if isinstance(event, events.GeventWillPatchEvent):
        raise events.DoNotPatch
