"""`unijob check --live`: a real message through each queue."""

import time
from collections.abc import Sequence
from datetime import timedelta

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, require
from unijob._config import registry
from unijob._config.settings import settings
from unijob._features.base import control_message
from unijob._features.ping import PING
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import is_overdue
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked


def unanswered(adapter: Adapter, queues: Sequence[str], patience: timedelta) -> list[str]:
    failed_set = require(adapter, FailedSet)
    asked: dict[str, dict[str, Envelope]] = {}
    for queue in queues:
        waits = {"now": 0.0} | ({"later": 0.5} if adapter.capabilities(queue).delay else {})
        jobs = [job.name for job in registry.users_jobs() if job.options.queue == queue]
        asked[queue] = {
            when: control_message(PING, adapter, queue, wait, (jobs, {})).replace(timeout=patience)
            for when, wait in waits.items()
        }
    waiting = {envelope.id: envelope for pings in asked.values() for envelope in pings.values()}
    adapter.send(list(map(settings().keys.seal, waiting.values())))
    obstacles: dict[str, None] = {}

    def collect(parked: Parked) -> bool:
        if parked.id in waiting:
            for line in parked.error.traceback.splitlines():
                obstacles[f"A worker of the queue {parked.queue} would not run its jobs: {line}."] = None
        abandoned = parked.job == PING and _clock.now() - parked.failed_at > patience  # by an interrupted check
        return waiting.pop(parked.id, None) is not None or abandoned

    deadline = time.monotonic() + patience.total_seconds() + 1  # so that no answer comes after the last look
    while waiting and time.monotonic() < deadline:
        time.sleep(0.25)
        failed_set.sweep_parked(collect)

    problems, seconds = list(obstacles), f"{patience.total_seconds():g} s"
    for queue, pings in asked.items():
        if pings["now"].id in waiting:
            problems.append(
                f"No worker answered on the queue {queue} within {seconds}: none reads it, or all are busy."
            )
        elif "later" in pings and pings["later"].id in waiting:
            problems.append(f"A delayed job on the queue {queue} did not run within {seconds}: nothing moves due jobs.")
    return problems


def unattended_schedules() -> list[str]:
    late = ", ".join(name for name, schedule in declared().items() if is_overdue(schedule))
    return [f"Nobody runs the schedule {late}. Start `unijob scheduler` with this application."] if late else []
