"""What a probe's jobs do. They know no backend, and report to a journal file."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SPEC = "UNIJOB_PROBE"
"""The environment variable that describes the current probe, in JSON."""

STALL = 5.0
"""How long a job stalls unless a timeout stops it, in seconds."""
WORK = 3.0
"""How long a job works, in seconds."""
TICK = 3
"""The seconds between a schedule's ticks."""
RATE = 2
"""The starts that a rate allows in a second."""
AT_ONCE = 8
"""How many `async def` jobs are offered to one process."""
AWAITED = {"awaits": WORK, "awaits long": 3 * WORK}
"""For each action that awaits, how many seconds it does so."""


def spec() -> dict[str, Any]:
    return dict(json.loads(os.environ[SPEC]))


def store() -> str | None:
    return f"sqlite:///{spec()['folder']}/store.db" if spec().get("own_store") else None


def threads() -> int:
    """How many jobs a worker is to run at once in one process, if it can."""
    return AT_ONCE if probing("asyncio") else 1


def probing(probe: str) -> bool:
    """Whether this trial runs that probe, or tries its ability together with others."""
    return spec().get("probe") == probe or probe in spec().get("abilities", ())


def write(mark: str) -> None:
    entry = {"mark": mark, "at": time.time(), "pid": os.getpid(), "thread": threading.get_ident()}
    with Path(spec()["folder"], "journal").open("ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


def perform(action: str, mark: str) -> None:
    write(mark)
    _ACTIONS[action](mark)


async def perform_async(action: str, mark: str) -> None:
    await asyncio.sleep(0)
    perform(action, mark)
    if action in AWAITED:
        await asyncio.sleep(AWAITED[action])
        write(f"{mark} finished")


async def perform_on_a_loop(action: str, mark: str) -> None:
    """Do any action as a job of a queue that is made for asyncio would: await the work, and block only in a thread."""
    awaiting = {"work": "awaits", "long": "awaits long"}.get(action, action)
    if awaiting in AWAITED:
        await perform_async(awaiting, mark)
    else:
        await asyncio.to_thread(perform, action, mark)


def _fail(mark: str) -> None:
    raise OSError("the probe's job fails on purpose")


def _gate(mark: str) -> None:
    give_up = time.monotonic() + 120
    while not Path(spec()["folder"], "gate").exists() and time.monotonic() < give_up:
        time.sleep(0.02)


def _work(mark: str, seconds: float = WORK) -> None:
    _spin(seconds, nap=0.02)
    write(f"{mark} finished")


def _brief(mark: str, *, flaky: bool) -> None:
    """A flaky one fails until it has failed once."""
    time.sleep(0.02)
    failed = Path(spec()["folder"], f"failed-{mark}")
    if flaky and not failed.exists():
        failed.touch()
        write(f"{mark} failed")
        _fail(mark)
    write(f"{mark} finished")


def _spin(seconds: float, nap: float = 0) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if nap:
            time.sleep(nap)


def _silent_socket() -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(STALL)
        with contextlib.suppress(TimeoutError):
            ours.recv(1)


def _catching(caught: type[BaseException]) -> None:
    end = time.monotonic() + STALL
    while time.monotonic() < end:
        with contextlib.suppress(caught):
            _spin(end - time.monotonic(), nap=0.02)


def _stalling(stall: Callable[[], None]) -> Callable[[str], None]:
    def action(mark: str) -> None:
        try:
            stall()
        finally:
            write(f"{mark} ended")

    return action


STALLS: dict[str, Callable[[], None]] = {
    "sleep": lambda: time.sleep(STALL),
    "socket": _silent_socket,
    "cpu": lambda: _spin(STALL),
    "catches Exception": lambda: _catching(Exception),
    "catches everything": lambda: _catching(BaseException),
}
_ACTIONS: dict[str, Callable[[str], None]] = {
    "note": lambda mark: None,
    "awaits": lambda mark: None,
    "awaits long": lambda mark: None,
    "dies": lambda mark: os.kill(os.getpid(), signal.SIGKILL),
    "long": lambda mark: _work(mark, 3 * WORK),
    "fail": _fail,
    "gate": _gate,
    "work": _work,
    "brief": lambda mark: _brief(mark, flaky=False),
    "a second": lambda mark: _work(mark, 1),
    "flaky": lambda mark: _brief(mark, flaky=True),
    **{name: _stalling(stall) for name, stall in STALLS.items()},
}
