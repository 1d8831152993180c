"""The few places at which the core calls `unijob.store`, for jobs that have a limit or keep a result.

Hooks and events cannot serve here. A slot is taken before a job counts as started, and renewed outside its process;
a state is written before the retry is sent; and a job is admitted at its commit, not at the call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from unijob._adapter.base import Adapter
    from unijob._config.registry import Declaration
    from unijob._config.settings import Settings
    from unijob._execute.outcome import Outcome
    from unijob._serialization.envelope import Envelope


class Keeper(Protocol):
    def vet(self, new: Settings) -> None:
        """Refuse a store's URL that cannot be used."""

    def refusal(self, job: Declaration, adapter: Adapter) -> Exception | None:
        """Why the job's limit or result cannot be honoured."""

    def sending(self, envelopes: Sequence[Envelope]) -> AbstractContextManager[Sequence[Envelope]]:
        """Stands around a send, and gives the envelopes that no limit drops."""

    def running(self, job: Declaration, envelope: Envelope, adapter: Adapter, run: Callable[[], Outcome]) -> Outcome:
        """Stands around a run, or puts it off."""

    def ended(self, job: Declaration, outcome: Outcome, adapter: Adapter) -> None:
        """Comes before the outcome is stored on the broker."""


keeper: Keeper
"""Set by `unijob.store`, which `unijob` always imports."""
