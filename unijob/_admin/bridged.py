"""What a bridge asks of unijob: to send its host's messages, and to answer the host's remote control."""

from collections.abc import Sequence
from typing import Any

from unijob._adapter.bridge import Bridge, TaskMessage
from unijob._admin.cancel import cancel_all
from unijob._config.settings import settings
from unijob._features.bridge import sending, tasks
from unijob._features.bridge.middleware import revocation_of
from unijob._features.cancel.requests import Requests
from unijob._features.heartbeats.records import Beat, Heartbeats


class Bridging:
    """Making one installs the bridge: from then on, this process knows the host's tasks as jobs."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._tasks = tasks.install(bridge)

    def is_native(self, name: str) -> bool:
        """Whether to send a task as if there were no bridge, since it is routed to its host's own adapter."""
        return sending.is_sent_natively(self._tasks, name)

    def has_native_routes(self) -> bool:
        """Whether the host's own broker is still one of the backends."""
        current = settings()
        return any(self._bridge.is_own(current.named(name)) for name in current.names)

    def send(self, message: TaskMessage, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Send a message as a job. The arguments are those inside it. This raises as `enqueue` does."""
        sending.send_task(self._tasks, message, (args, kwargs))

    def note_unsendable(self, error: Exception) -> None:
        """Call it if the host cannot encode a message. A run that this message would continue is parked."""
        sending.note_unsendable(error)

    def revoke(self, task_ids: Sequence[str], *, terminate: bool) -> None:
        """Keep these tasks from starting. With `terminate`, stop them if they run."""
        ids = [tasks.job_id(each) for each in task_ids]
        if terminate:
            cancel_all(ids)
        else:
            Requests.of(settings().require_store("Revoking a task")).add([revocation_of(id) for id in ids])

    def workers(self) -> list[Beat]:
        """The latest heartbeat of each process that is alive, with what it runs."""
        return Heartbeats(settings().require_store("Asking the workers")).alive()
