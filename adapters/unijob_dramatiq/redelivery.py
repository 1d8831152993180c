"""Telling whether a message may have killed a worker before, without slowing the messages that have not."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from unijob.adapter import Adapter, CrashCounter

_MOST_IN_A_SPELL = 100
_SPELL = 10.0


def is_redelivered(message: Any) -> bool:
    """Only RabbitMQ says so."""
    return bool(getattr(message, "redelivered", False))


class Redeliveries:
    def __init__(self, adapter: Adapter, broker: Any) -> None:
        self._counter = CrashCounter(adapter)
        self._broker = broker
        self._spell_ends = 0.0
        self._counted_in_spell = 0

    def counting(self, message: Any) -> AbstractContextManager[int]:
        """Stand around a delivery, and give the number of its crashes so far."""
        redelivered = is_redelivered(message)
        if redelivered or self._may_be_back_on_redis(message):
            return self._counter.counting(str(message.message_id), redelivered=redelivered)
        return nullcontext(0)

    def _may_be_back_on_redis(self, message: Any) -> bool:
        """A dead worker's messages come back no sooner than its heartbeat's timeout, so a younger one is new.

        An old backlog looks the same, so only a few are counted in each spell. A job that keeps coming back is among
        them once that backlog is gone.
        """
        if "redis_message_id" not in message.options:
            return False
        age_in_ms = time.time() * 1000 - message.message_timestamp
        if age_in_ms < getattr(self._broker, "heartbeat_timeout", 0):
            return False
        now = time.monotonic()
        if now > self._spell_ends:
            self._spell_ends = now + _SPELL
            self._counted_in_spell = 0
        self._counted_in_spell += 1
        return self._counted_in_spell <= _MOST_IN_A_SPELL
