"""Naming parked records, where the broker does not."""

import time

from unijob.adapter import Parked


def key_of(parked: Parked) -> str:
    """A new one for each failure, so that removing one never removes a later one of the same job."""
    return f"{time.time_ns():016x}-{parked.id}"
