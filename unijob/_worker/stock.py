"""What unijob does in the background of a host's own worker."""

from contextlib import ExitStack

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._middleware import start_in_worker
from unijob._threads import Periodic

_POLL_EVERY = 0.25


def start_background(adapter: Adapter) -> ExitStack:
    """Start the threads that relay the outbox, and move due jobs where unijob holds them. Close the result to stop."""
    in_use = any(settings().named(name) is adapter for name in settings().names)
    running = start_in_worker(stock=True) if in_use else ExitStack()
    if promote_due := getattr(adapter, "promote_due", None):
        running.callback(Periodic("Moving due jobs", promote_due, _POLL_EVERY).start().stop, 0)
    return running
