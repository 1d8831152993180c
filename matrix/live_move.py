"""Moves a Celery application to another backend and back while its producer runs, and counts each step of each order.

The tasks are shifted one by one, with chains and chords in flight, and `migrate --native` carries what waits.
Run by itself, it does so from Redis and from RabbitMQ, and fails if a step is lost or repeated.
"""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from support.servers import RabbitMQ, Redis
from unijob_contract import journal
from unijob_contract.deployment import Worker
from unijob_contract.waiting import wait_for

STEPS = ("reserve", "charge", "ship")
PATIENCE = 90


class LiveMove:
    """The journal has to be set, by TEST_JOURNAL."""

    def __init__(self, folder, *, old, new, results, pause=0.02, runs=100):
        """`pause` is between two orders. Each stage lasts until its worker has had so many `runs`."""
        self.folder = folder
        self.runs = runs
        self.queue = f"shop-{uuid.uuid4().hex[:8]}"
        given = {"folder": str(folder), "name": self.queue, "old": old, "new": new, "results": results, "pause": pause}
        self.environment = os.environ | {"LIVE_MOVE": json.dumps(given), "UNIJOB_APP": "moving_shop", "UNIJOB_URL": ""}
        self.processes = []

    def run(self):
        try:
            return self._there_and_back()
        finally:
            for process in self.processes:
                process.kill()

    def _there_and_back(self):
        native = self._start_celery("native")
        bridged = self._start("bridged", "unijob worker --backend new")
        producer = self._start("producer", "moving_shop")
        self._await_runs("native", "ship")
        for step in STEPS[:2]:
            self._flag(step).touch()
            self._await_runs("bridged", step)

        self._stop_celery(native)
        self._await_runs("bridged", "charge")  # the last links of these wait on the old broker
        self._flag("ship").touch()
        there = self._migrate("default", "new")
        self._await_runs("bridged", "ship")

        bridged.stop()
        for step in reversed(STEPS):
            self._flag(step).unlink()
        back = self._migrate("new", "default")
        self._start_celery("returned")
        self._await_runs("returned", "ship")

        (self.folder / "stop").touch()
        assert producer.wait() == 0, producer.log
        # A send that was under way at a switch may have reached the other backend after its migration.
        back += self._migrate("new", "default")
        return self._count() | {"moved": there, "moved_back": back}

    def _count(self):
        orders = int((self.folder / "accepted").read_text())
        expected = {f"{order} {step}" for order in range(orders) for step in STEPS}
        with suppress(AssertionError, TimeoutError):
            wait_for(lambda: expected <= set(journal.marks()), PATIENCE)
        self.processes[-1].stop()
        counts = Counter(journal.marks())
        return {
            "orders": orders,
            "lost": sorted(expected - counts.keys()),
            "repeated": sorted(mark for mark, count in counts.items() if count > 1),
        }

    def _flag(self, step):
        return self.folder / f"shifted-{step}"

    def _start(self, name, command):
        words = [sys.executable, "-m", *command.split()]
        self.processes.append(Worker(words, self.environment | {"WORKER": name}, self.folder / f"{name}.log"))
        return self.processes[-1]

    def _start_celery(self, name):
        return self._start(name, f"celery -A moving_shop worker -c 1 -n {self.queue} --without-mingle --without-gossip")

    def _stop_celery(self, worker):
        """Celery can lose the acknowledgements of its last moment, and then repeats those tasks. So it first idles."""
        self._command(f"celery -A moving_shop control -t 20 -d celery@{self.queue} cancel_consumer {self.queue}")
        self._await_runs("bridged", "charge")
        worker.stop()

    def _await_runs(self, worker, step):
        def count():
            return sum(run.worker == worker and run.mark.endswith(step) for run in journal.read())

        wanted = count() + self.runs
        wait_for(lambda: count() >= wanted, PATIENCE, lambda: "\n".join(each.log for each in self.processes))

    def _migrate(self, source, target):
        report = json.loads(self._command(f"unijob migrate --from {source} --to {target} --native --json"))
        return sum(row["count"] for row in report["moved"])

    def _command(self, command):
        words = [sys.executable, "-m", *command.split()]
        done = subprocess.run(words, env=self.environment, cwd=self.folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def main():
    failed = False
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        redis = stack.enter_context(Redis(Path(root, "redis"))).url
        rabbitmq = stack.enter_context(RabbitMQ(Path(root, "rabbitmq"))).url
        moves = {
            "Redis to Dramatiq on RabbitMQ": (redis, f"dramatiq+{rabbitmq}"),
            "RabbitMQ to RQ on Redis": (rabbitmq, f"rq+{redis}"),
        }
        for title, (old, new) in moves.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            os.environ["TEST_JOURNAL"] = str(folder / "journal")
            found = LiveMove(folder, old=old, new=new, results=redis).run()
            print(f"From Celery on {title}, and back: {json.dumps(found)}")
            if found["lost"] or found["repeated"]:
                failed = True
    if failed:
        sys.exit("A live move lost or repeated a task.")


if __name__ == "__main__":
    main()
