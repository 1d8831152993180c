"""Runs the jobs of demo_app.py on the stock workers of Huey, Celery, RQ and Dramatiq, and shows what each did.

With redis-server on the path it starts a private one. Without it, it runs the backends that need no server.
Everything is kept in a temporary folder, which is deleted afterwards.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
PROGRAMS = Path(sys.executable).parent
PATIENCE = 90  # seconds, for a crowded machine

# A signal only sets this, since an exception could fall between a process's start and the note to kill it.
interrupted = threading.Event()


@dataclass
class Backend:
    name: str
    broker: str
    worker: str
    """The stock worker's command. Each runs one job at a time, so that the order shows."""


HUEY = Backend("Huey", "SQLite", "huey_consumer demo_app.app")
CELERY_WORKER = "celery -A demo_app worker -c 1"
WITH_REDIS = [
    HUEY,
    Backend("Celery", "Redis", CELERY_WORKER),
    Backend("RQ", "Redis", "rq worker --config demo_app"),
    Backend("Dramatiq", "Redis", "dramatiq demo_app -p 1 -t 1"),
]
WITHOUT_A_SERVER = [HUEY, Backend("Celery", "files", CELERY_WORKER)]


class Process:
    """A program that runs in a folder and logs there. It is killed with its children when `cleanup` closes."""

    def __init__(self, command: Sequence[str], folder: Path, variables: dict[str, str], cleanup: ExitStack) -> None:
        # The user's own settings, such as CELERY_BROKER_URL, must not lead the demo to a real broker.
        theirs = ("UNIJOB_", "CELERY_", "RQ_", "DEMO_", "DJANGO_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        environment |= variables | {"PYTHONPATH": str(EXAMPLES), "TMPDIR": str(folder)}
        self.name = Path(command[0]).name
        self.log = folder / f"{self.name}.log"
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its children can be killed with it
            )
        cleanup.callback(self.kill)

    def kill(self) -> None:
        if self.popen.returncode != 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for what this process is to bring about, or end the demo with its log."""
        give_up = time.monotonic() + PATIENCE
        while not condition():
            if self.popen.poll() or time.monotonic() > give_up:
                sys.exit(f"{self.name} did not do its part. Its log:\n{self.log.read_text()}")
            if interrupted.is_set():
                sys.exit(130)
            time.sleep(0.05)


class Showing:
    """The demo on one backend."""

    def __init__(self, backend: Backend, parent: Path, redis_socket: str, cleanup: ExitStack) -> None:
        self.backend = backend
        self.folder = parent / backend.name
        self.folder.mkdir()
        self._variables = {"DEMO_BACKEND": backend.name, "DEMO_FOLDER": str(self.folder), "DEMO_REDIS": redis_socket}
        self._cleanup = cleanup

    def send(self) -> None:
        self._sender = Process([sys.executable, "-m", "demo_app"], self.folder, self._variables, self._cleanup)

    def start_worker(self) -> None:
        """The worker starts once all jobs are sent, so that the urgent one has others to pass."""
        self._sender.wait_until(lambda: self._sender.popen.poll() == 0)
        program, *arguments = self.backend.worker.split()
        self._worker = Process([str(PROGRAMS / program), *arguments], self.folder, self._variables, self._cleanup)

    def wait(self) -> None:
        self._worker.wait_until(lambda: bool(self.events("called") and self.events("reminded")))

    def events(self, kind: str) -> list[dict]:
        with (self.folder / "events").open("a+") as file:
            file.seek(0)
            events = [json.loads(line) for line in file if line.endswith("\n")]
        return [event for event in events if event["event"] == kind]

    def column(self) -> list[str]:
        if self.events("refused"):
            priority = "refused *"
        else:
            place = [event["who"] for event in self.events("greeted")].index("urgent")
            priority = "ran first" if place == 0 else f"ran after {place}"
        delay = f"after {self.events('reminded')[0]['after']:.1f} s"
        retry = f"on attempt {self.events('called')[0]['attempt']}"
        return [self.backend.name, f"on {self.backend.broker}", delay, priority, retry]


def start_redis(program: str, folder: Path, cleanup: ExitStack) -> str:
    """Start a Redis that has no port, but only a socket in the demo's folder, and return that."""
    socket = folder / "redis.sock"
    server = Process([program, "--port", "0", "--unixsocket", str(socket), "--save", ""], folder, {}, cleanup)
    server.wait_until(socket.exists)
    return str(socket)


def print_results(showings: list[Showing]) -> None:
    labels = ["", "", "wait=3", "priority=0, sent last", "retry, failing twice"]
    print()
    for label, *cells in zip(labels, *(showing.column() for showing in showings), strict=True):
        print(f"{label:<23}{''.join(f'{cell:<14}' for cell in cells)}".rstrip())
    for showing in showings:
        for refusal in showing.events("refused"):
            print("\n* An option is honoured or refused, and never ignored. enqueue raised:")
            message = f"UnsupportedOption: {refusal['message']}"
            print(textwrap.fill(message, 79, initial_indent="  ", subsequent_indent="  "))


def main(cleanup: ExitStack) -> None:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="demo-")))
    redis_server = shutil.which("redis-server")
    if redis_server:
        backends, redis_socket = WITH_REDIS, start_redis(redis_server, folder, cleanup)
    else:
        backends, redis_socket = WITHOUT_A_SERVER, ""

    print("The same jobs, from examples/demo_app.py, on each backend's stock worker:\n")
    for backend in backends:
        print(f"  $ {backend.worker}", flush=True)
    showings = [Showing(backend, folder, redis_socket, cleanup) for backend in backends]
    for showing in showings:
        showing.send()
    for showing in showings:
        showing.start_worker()
    for showing in showings:
        showing.wait()

    print_results(showings)
    if not redis_server:
        print("\nRQ and Dramatiq need a server. With redis-server on the path, all four run.")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    with ExitStack() as stack:
        main(stack)
