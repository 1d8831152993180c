"""Huey's key layout, message format and worker, for the engine."""

from typing import Any

from unijob.adapter import Worker


def work(engine: Any, worker: Worker) -> None:
    from unijob_huey.managed.worker import work

    work(engine, worker)
