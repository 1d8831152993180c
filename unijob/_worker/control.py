"""Questions that a worker asks a job process as a whole, on a socket that no job uses.

The process echoes a question once it has done what that asks. It cannot while a job holds the GIL, so the worker
never waits for long.
"""

import select
import threading
import time
from contextlib import suppress

from unijob._worker.channel import Channel

LOADED = b"loaded"
"""The process sends this unasked, when it has loaded the application."""

PING = b"ping"
"""It is answered as long as the process's threads can run."""

PING_LOOP = b"ping loop"
"""It is answered as long as the event loop of the process's async jobs turns."""

FLUSH = b"flush"
"""It is answered when the process has sent the spans that it had buffered."""

_LOOK_EVERY = 0.02


class Control:
    """The worker's end of that socket. Any thread may use it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._answers = select.poll()
        self._answers.register(channel.descriptor, select.POLLIN)
        self._lock = threading.Lock()
        self._asked_at = {LOADED: time.monotonic()}
        """When each question was asked that has no answer yet."""
        self._connected = True

    def unanswered_for(self, question: bytes) -> float:
        """Ask, unless the last time has no answer yet. Returns how many seconds that answer has been awaited."""
        with self._lock:
            self._read_answers(0)
            if question not in self._asked_at:
                self._asked_at[question] = time.monotonic()
                if self._connected:
                    with suppress(OSError):
                        self._channel.send(question)
            return time.monotonic() - self._asked_at[question]

    def ask(self, question: bytes, seconds: float) -> bool:
        """Ask, and return whether the answer came within that time."""
        self.unanswered_for(question)
        return self.wait_for(question, seconds)

    def wait_for(self, answer: bytes, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                self._read_answers(_LOOK_EVERY)
                if answer not in self._asked_at:
                    return True
            if not self._connected or time.monotonic() >= deadline:
                return False

    def disconnect(self) -> None:
        """Call it before the socket is closed, since another file may then get its number."""
        with self._lock:
            self._connected = False

    def _read_answers(self, seconds: float) -> None:
        while self._connected and (self._channel.unread or self._answers.poll(seconds * 1000)):
            try:
                self._asked_at.pop(self._channel.receive(), None)
            except BlockingIOError:  # the rest of that answer is still to come
                return
            except (EOFError, OSError):
                self._connected = False
            seconds = 0
