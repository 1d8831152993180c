"""What unijob does in the background of a host's own worker."""

import logging
from contextlib import ExitStack

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Promoting, implements, require
from unijob._config.settings import settings
from unijob._middleware import Role, Serving, start_in_worker
from unijob._threads import Periodic

log = logging.getLogger("unijob")

_POLL_EVERY = 0.25
_PATIENCE_AT_STOP = 1.0


def start_background(adapter: Adapter, serving: Serving | None = None) -> ExitStack:
    """Start the threads that relay the outbox, move due jobs and send heartbeats. Close the result to stop them."""
    running = ExitStack()
    try:
        if any(settings().named(name) is adapter for name in settings().names):
            running.enter_context(start_in_worker(Role(adapter, serving or Serving(), stock=True)))
        if implements(adapter, Promoting):
            moving = Periodic("Moving due jobs", require(adapter, Promoting).promote_due, _POLL_EVERY).start(
                at_once=True
            )
            running.callback(moving.stop, _PATIENCE_AT_STOP)
    except Exception:
        log.exception("unijob is not set up rightly. The worker goes on with its own tasks.")
    return running
