"""Celery's remote control: unijob answers `revoke`, `ping` and `active`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from celery import Celery, states
from celery.platforms import signals
from celery.utils.functional import maybe_list
from celery.utils.nodenames import NODENAME_DEFAULT, nodename

from unijob.adapter import Bridging
from unijob.errors import UnsupportedOption
from unijob_celery.compat import replace_control

Replies = dict[str, Any]
"""Each worker's answer, by its name."""

_WAITING = (states.PENDING, states.RECEIVED, states.RETRY, states.REJECTED)
_ENDING_SIGNALS = ("TERM", "KILL", "INT", "QUIT")


def intercept(app: Celery, bridging: Bridging) -> None:
    def extend(base: type) -> type:
        class BridgedControl(base):
            def broadcast(
                self, command: str, arguments: Any = None, destination: Any = None, *more: Any, **options: Any
            ) -> Any:
                native = bridging.has_native_routes()
                if command not in _COMMANDS and not native:
                    raise _refusal(command)
                ours: Replies = {}
                if command in _COMMANDS:
                    ours = _COMMANDS[command](app, bridging, arguments or {})
                replies = [{name: reply} for name, reply in ours.items() if not destination or name in destination]
                if callback := options.get("callback"):
                    for reply in replies:
                        callback(reply)
                theirs = None
                if native:
                    theirs = super().broadcast(command, arguments, destination, *more, **options)
                return _merged(theirs or [], replies) if options.get("reply") else None

            def purge(self, *args: Any, **options: Any) -> Any:
                if not bridging.has_native_routes():
                    raise _refusal("purge")
                return super().purge(*args, **options)

        return BridgedControl

    replace_control(app, extend)


def _refusal(command: str) -> UnsupportedOption:
    return UnsupportedOption(
        f"Celery's command {command!r} needs Celery's own workers, and the tasks are bridged. unijob answers revoke, "
        "ping and active. For the rest, see `unijob status`, `workers`, `jobs`, `pause` and `cancel`."
    )


def _merged(theirs: list[Replies], ours: list[Replies]) -> list[Replies]:
    """An old worker and a new one on the same machine have one name."""
    merged: Replies = {}
    for replies in [*theirs, *ours]:
        for name, reply in replies.items():
            both_list_tasks = isinstance(merged.get(name), list) and isinstance(reply, list)
            merged[name] = merged[name] + reply if both_list_tasks else reply
    return [{name: reply} for name, reply in merged.items()]


def _revoke(app: Celery, bridging: Bridging, arguments: dict[str, Any]) -> Replies:
    ids = [str(each) for each in maybe_list(arguments["task_id"]) or ()]
    terminate, signal = bool(arguments.get("terminate")), arguments.get("signal")
    workers = bridging.workers()
    running = {run.id for beat in workers for run in beat.runs}
    only_signals = terminate and signal and signals.signum(signal) not in map(signals.signum, _ENDING_SIGNALS)
    if only_signals and (running.intersection(ids) or not bridging.has_native_routes()):
        raise UnsupportedOption(
            f"A bridged task can be terminated, but not be sent {signal}. Leave out signal=, and let the task "
            "clean up in a `finally`."
        )
    bridging.revoke(ids, terminate=terminate)
    if app.conf.result_backend:
        # As on Celery's worker, a caller learns of it now, and not only once the task is due.
        for id in ids:
            if id not in running and app.backend.get_state(id) in _WAITING:
                app.backend.mark_as_revoked(id, "revoked", store_result=True)
    return {_name(beat): {"ok": f"tasks {', '.join(ids)} flagged as revoked"} for beat in workers}


def _ping(app: Celery, bridging: Bridging, arguments: dict[str, Any]) -> Replies:
    return {_name(beat): {"ok": "pong"} for beat in bridging.workers()}


def _active(app: Celery, bridging: Bridging, arguments: dict[str, Any]) -> Replies:
    """A heartbeat holds no arguments, so those are empty."""
    replies: Replies = defaultdict(list)
    for beat in bridging.workers():
        replies[_name(beat)] += [
            {
                "id": run.id,
                "name": run.job,
                "type": run.job,
                "args": [],
                "kwargs": {},
                "hostname": _name(beat),
                "time_start": run.began,
                "acknowledged": True,
                "delivery_info": {"exchange": "", "routing_key": run.queue},
                "worker_pid": beat.pid,
            }
            for run in beat.runs
        ]
    return replies


def _name(beat: Any) -> str:
    return str(nodename(NODENAME_DEFAULT, beat.host))


_COMMANDS: dict[str, Callable[[Celery, Bridging, dict[str, Any]], Replies]] = {
    "revoke": _revoke,
    "ping": _ping,
    "active": _active,
}
