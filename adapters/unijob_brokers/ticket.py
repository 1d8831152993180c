"""One message on its way through a backend's worker."""

import logging
from collections.abc import Callable
from typing import Any

from unijob.adapter import JobFailed


class Ticket:
    """Stands in for the job's arguments, so that the backend has none to log, and remembers how to answer."""

    def __init__(self, deliver: Callable[[], None], receipt: Any) -> None:
        self._deliver = deliver
        self.receipt = receipt
        self.settled = False
        """Whether the message may be acknowledged. If not, it has to go back."""

    def run(self) -> None:
        try:
            self._deliver()
        except JobFailed:
            self.settled = True
            raise
        self.settled = True

    def __repr__(self) -> str:
        return "..."


def foreign(error: Exception) -> str:
    """Why a message was parked unread. The error's text is left out, since it may quote the message."""
    return f"it is not a message that unijob sent ({type(error).__name__})"


def set_log_level(level: int, *loggers: str) -> None:
    for name in loggers:
        logging.getLogger(name).setLevel(level)
