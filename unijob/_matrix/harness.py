"""One probe's hold on its subject: sending, starting and signalling workers, and reading the journal."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from unijob._matrix.subject import Order

PATIENCE = 60.0
"""The seconds to wait for what is sure to happen on a set-up that works, even on a crowded machine."""


class NotApplicable(Exception):
    """The probe's question makes no sense on this set-up."""


class Silent(Exception):
    """A plain job did not run, so nothing further can be measured."""


class ProbeHarness:
    def __init__(self, subject: Any, folder: Path, patience: float = PATIENCE) -> None:
        self.subject = subject
        self.folder = folder
        self.patience = patience
        self.workers: list[subprocess.Popen[bytes]] = []
        self._entries: list[Any] = []
        self._read_to = 0
        self._starting = threading.Lock()

    @property
    def has_workers(self) -> bool:
        return self.subject.command(["default"]) is not None

    def send(self, action: str, mark: str, **options: Any) -> Any:
        return self.subject.send(Order(action, mark, **options))

    def start(self, *queues: str) -> None:
        self.launch(self.subject.command(list(queues or ["default"])))

    def launch(self, command: list[str] | None) -> None:
        if command:
            with self._starting, (self.folder / "workers.log").open("ab") as log:
                worker = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
                self.workers.append(worker)

    def start_idle(self) -> None:
        self.start()
        self.flush(f"idle {len(self.workers)}")

    def flush(self, mark: str, **options: Any) -> Any:
        """Send a plain job and wait for it."""
        self.send("note", mark, **options)
        return self.expect(mark)

    def expect(self, mark: str) -> Any:
        if not self.wait(lambda: self.seen(mark), self.patience):
            raise Silent
        return self.seen(mark)[0]

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def journal(self) -> list[Any]:
        with (self.folder / "journal").open("a+b") as file:
            file.seek(self._read_to)
            lines = file.read().split(b"\n")[:-1]
        self._read_to += sum(len(line) + 1 for line in lines)
        self._entries += [SimpleNamespace(**json.loads(line)) for line in lines]
        return self._entries

    def seen(self, mark: str) -> list[Any]:
        return [entry for entry in self.journal() if entry.mark == mark]

    def marks(self) -> list[str]:
        return [entry.mark for entry in self.journal()]

    def open_gate(self) -> None:
        (self.folder / "gate").touch()

    def signal_all(self, worker: subprocess.Popen[bytes], job: int, number: int) -> None:
        """Signal each of the worker's processes once. Some run the job outside their process group."""
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(job) != worker.pid:
                os.kill(job, number)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, number)

    def abandon(self) -> None:
        """From another thread: stop every worker, also one that is just starting, and end this process."""
        with self._starting:
            self.close()
            os._exit(1)

    def close(self) -> None:
        self.open_gate()
        self.kill_workers()

    def kill_workers(self) -> None:
        for worker in self.workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
