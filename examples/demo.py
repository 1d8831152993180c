"""Enqueues a delayed, a prioritised and a retried job, runs a worker, and shows what happened.

It uses a SQLite file in a temporary folder, unless UNIJOB_URL names another backend.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import unijob


def say(text: str) -> None:
    run = unijob.current()
    print(f"{time.time() - run.enqueued_at.timestamp():4.1f} s after it was sent: {text}", flush=True)


@unijob.job
def greet(name: str) -> None:
    say(f"hello, {name} (priority {unijob.current().priority})")


@unijob.job(retry=unijob.Retry(on=ConnectionError, attempts=3, wait=0.5))
def call_flaky_service() -> None:
    attempt = unijob.current().attempt
    say(f"attempt {attempt} {'failed' if attempt < 3 else 'succeeded'}")
    if attempt < 3:
        raise ConnectionError("the service is busy")
    Path(os.environ["DEMO_FOLDER"], "retried").touch()


@unijob.job
def remind() -> None:
    say("the reminder that had to wait 3 s")
    Path(os.environ["DEMO_FOLDER"], "delayed").touch()


def main(folder: Path) -> None:
    try:
        remind.using(wait=3).enqueue()
    except unijob.UnsupportedOption as refusal:  # inline:// cannot wait, and says so
        print(f"Refused: {refusal}")
        (folder / "delayed").touch()
    greet.enqueue("first in line")
    call_flaky_service.enqueue()
    greet.using(priority=0).enqueue("last in line, but urgent")

    give_up = time.monotonic() + 60

    def finished() -> bool:
        if time.monotonic() > give_up:
            return True
        return (folder / "retried").exists() and (folder / "delayed").exists()

    if "+" not in os.environ["UNIJOB_URL"]:  # inline:// and thread:// need no worker
        while not finished():
            time.sleep(0.1)
        return
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    command = [sys.executable, "-m", "unijob"]
    with (folder / "worker.log").open("w") as log:
        worker = subprocess.Popen([*command, "worker", "-A", "demo"], stderr=log)
    while not finished() and worker.poll() is None:
        time.sleep(0.1)
    worker.terminate()
    if worker.wait():
        sys.exit((folder / "worker.log").read_text())
    print("\n$ unijob status", flush=True)
    subprocess.run([*command, "status", "-A", "demo"], check=True)


# A prefix of its own keeps the demo away from any real jobs on that broker.
PREFIX = "demo"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["DEMO_FOLDER"] = temporary
        os.environ["UNIJOB_URL"] = os.environ.get("UNIJOB_URL") or f"huey+sqlite:///{temporary}/jobs.db"
        try:
            unijob.configure(queue_prefix=PREFIX)
            main(Path(temporary))
        except unijob.UnijobError as error:
            sys.exit(f"Error: {error}")
else:
    unijob.configure(queue_prefix=PREFIX)
