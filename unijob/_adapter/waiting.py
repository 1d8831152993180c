"""Messages that wait on a broker, as an adapter shows them to the core."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from unijob._serialization.envelope import Envelope


@dataclass(frozen=True, kw_only=True)
class Native:
    """A call of one of the backend's own tasks."""

    name: str
    id: str
    args: Sequence[Any] = field(repr=False)
    kwargs: Mapping[str, Any] = field(repr=False)
    due: datetime | None = None
    expires: datetime | None = None
    ties: str | None = None
    """What ties it to its backend, such as "is in a chain or chord"."""
    content: Callable[[], bytes] | None = field(default=None, repr=False)
    """It gives the whole message, for the backend's bridge to carry."""
    headers: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the host's own code added to its message, such as a tenant."""


@dataclass(frozen=True)
class Waiting:
    """`content` is an envelope's text. For any other message, it is a function that reads it, and may unpickle."""

    queue: str
    content: str | bytes | Callable[[], Native | str] = field(repr=False)
    delayed: bool = False


Choose = Callable[[Waiting], Envelope | None]
Move = Callable[[list[Envelope]], None]
