"""`unijob.pause` and `unijob.resume`."""

import re
from collections.abc import Iterable, Sequence

from unijob._adapter.base import Adapter
from unijob._admin.status import is_attached, is_only_the_hosts
from unijob._config.settings import is_glob, settings
from unijob._features.base import best_effort
from unijob._features.pause import aside
from unijob._features.pause.pauses import Pauses, State
from unijob._features.sweeps import look_after_resumed
from unijob.errors import ConfigurationError, InvalidArguments

_QUEUE_OR_GLOB = re.compile(r"[A-Za-z0-9_.:*?!\[\]-]{1,100}")
_SEND_FOR = 2.0  # seconds


def pause(*queues: str) -> None:
    """Start no more jobs from these queues, on any worker, until `resume`. Each is a name or a glob.

        unijob.pause("mail", "tenant-*")

    It holds within 2 s, and outlasts restarts. Running jobs finish, and `enqueue` goes on accepting jobs.
    """
    _change(queues, pauses=True)


def resume(*queues: str) -> None:
    """Let the jobs of these queues start again, in their order. Each is a name or a glob."""
    view, before = _change(queues, pauses=False)
    after = view.state

    def is_resumed(queue: str) -> bool:
        return before.is_paused(queue) and not after.is_paused(queue)

    with best_effort("sent back after a pause"):  # workers send the rest
        aside.send_all_back(view, _SEND_FOR)
        for name in settings().names:
            look_after_resumed(view.store, settings().named(name), is_resumed, _SEND_FOR)


def caveat(adapters: Iterable[Adapter], queue: str) -> str | None:
    """Say what a pause of this queue does not hold."""
    adapters = list(adapters)
    if not is_glob(queue) and all(is_only_the_hosts(adapter, queue) for adapter in adapters):
        return f"No job of this application uses {queue}, and a pause does not hold a host's own tasks."
    if any(map(is_attached, adapters)):
        return "The host's own tasks go on."
    return None


def _change(queues: Sequence[str], *, pauses: bool) -> tuple[Pauses, State]:
    """Add the rules. Return the view, and the state from before the change."""
    if not queues or not all(isinstance(each, str) and _QUEUE_OR_GLOB.fullmatch(each) for each in queues):
        raise InvalidArguments('Name one or more queues, or globs for them, as in pause("mail", "tenant-*").')
    if settings().adapter.in_caller and not settings().backends:
        raise ConfigurationError(f"{settings().adapter.name} runs jobs at once, so it has no queue to pause.")

    def add_rules(state: State) -> None:
        for queue in queues:
            state.add_rule(queue, pauses=pauses)

    view = Pauses.of(settings().require_store("Pausing"))
    before = view.read()
    view.change(add_rules)
    return view, before
