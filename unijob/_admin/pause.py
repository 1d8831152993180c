"""`unijob.pause` and `unijob.resume`."""

import re
from collections.abc import Sequence

from unijob._config.settings import settings
from unijob._features.base import best_effort
from unijob._features.pause import aside
from unijob._features.pause.pauses import Pauses, State
from unijob.errors import ConfigurationError, InvalidArguments

_QUEUE_OR_GLOB = re.compile(r"[A-Za-z0-9_.:*?!\[\]-]{1,100}")


def pause(*queues: str) -> None:
    """Start no more jobs from these queues, on any worker, until `resume`. Each is a name or a glob.

        unijob.pause("mail", "tenant-*")

    It holds within 2 s, and outlasts restarts. Running jobs finish, and `enqueue` goes on accepting jobs.
    """
    _change(queues, pauses=True)


def resume(*queues: str) -> None:
    """Let the jobs of these queues start again, in their order. Each is a name or a glob."""
    pauses = _change(queues, pauses=False)
    with best_effort("sent back after a pause"):  # workers send the rest
        aside.send_back(pauses, 2)


def _change(queues: Sequence[str], *, pauses: bool) -> Pauses:
    if not queues or not all(isinstance(each, str) and _QUEUE_OR_GLOB.fullmatch(each) for each in queues):
        raise InvalidArguments('Name one or more queues, or globs for them, as in pause("mail", "tenant-*").')
    if settings().adapter.in_caller and not settings().backends:
        raise ConfigurationError(f"{settings().adapter.name} runs jobs at once, so it has no queue to pause.")

    def add_rules(state: State) -> None:
        for queue in queues:
            state.add_rule(queue, pauses=pauses)

    view = Pauses.of(settings().require_store("Pausing"))
    view.change(add_rules)
    return view
