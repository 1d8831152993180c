"""Where the worker's loop gets its messages: one for each slot that is ready, and none ahead."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from unijob.adapter import Answer, Reservation, Worker


@dataclass(slots=True, eq=False, repr=False)
class Delivery:
    queue: str
    priority: int
    token: Any
    """What the broker knows it by."""
    item: bytes
    """What stood in the backend's queue: the message, or its id."""
    crashes: int
    """How often a run of it began and never ended."""
    body: bytes | None = None
    """What the backend stores under that id, if the broker has sent it along."""


class Consumer(ABC):
    """A broker's side of the loop. Use it as a context manager, and answer each delivery with `ack` or `nack`."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def take(self, seconds: float) -> Delivery | None:
        """Wait about that long for a message. Only one thread at a time calls this, and it has a slot."""

    @abstractmethod
    def ack(self, delivery: Delivery, *, fetch: bool) -> Delivery | None:
        """Delete the message. With `fetch`, its slot is free for the next, which this returns if it is at hand."""

    @abstractmethod
    def nack(self, delivery: Delivery) -> None:
        """Give the message back."""

    def execute(self, reservation: Reservation, delivery: Delivery, payload: str) -> Answer:
        return reservation.execute(payload, delivery.queue, crashes=delivery.crashes)

    def whole_message(self, delivery: Delivery) -> bytes:
        """Everything that the broker stores of a delivery, for parking it as unreadable."""
        return delivery.item
