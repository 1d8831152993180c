"""One test's installation: a backend, a namespace, and the processes that run on it."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest

import unijob
from unijob.adapter import Consuming, TellingIfDrained, implements, load_application
from unijob_contract import journal
from unijob_contract.waiting import wait_for

QUEUES = ["tenant-*", "spare"]


class Deployment:
    lateness = 2
    """How late a delayed job may be, in seconds."""

    counts_all = False
    """Whether its broker is known to count delayed and running jobs."""

    fetches_ahead = False
    """Whether a busy worker holds jobs that an idle one could run."""

    def __init__(self, url, folder, server=None, app="unijob_contract.jobs"):
        self.url = url
        self.folder = folder
        self.server = server
        self.app = app
        self.prefix = f"t{uuid.uuid4().hex[:10]}"
        self.workers = []
        self.configure()

    def configure(self, **options):
        """Configure this process, and the commands that are started from now on."""
        self.options = {"queue_prefix": self.prefix, "queues": QUEUES, **options}
        unijob.configure(self.url, **self.options)
        self.adapter = load_application()

    @property
    def can(self):
        return self.adapter.capabilities("default")

    @property
    def remote(self):
        return implements(self.adapter, Consuming)

    def needs(self, *options):
        for option in options:
            if not getattr(self.adapter.capabilities("mail"), option):
                pytest.skip(f"it has no {option}")

    def environment(self, **more):
        return os.environ | {
            "UNIJOB_URL": self.url,
            "UNIJOB_APP": f"{self.app},unijob_contract.configured",
            "TEST_OPTIONS": json.dumps(self.options),
            **more,
        }

    def command(self, *arguments, code=0, **more):
        done = subprocess.run(
            [sys.executable, "-m", "unijob", *arguments],
            env=self.environment(**more),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def report(self, *arguments, code=0):
        return json.loads(self.command(*arguments, "--json", code=code).stdout)

    def start(self, *arguments, **more):
        """Start a worker. The adapters that need none are always at work."""
        if not self.remote:
            return None
        return self.launch([sys.executable, "-m", "unijob", "worker", *arguments], **more)

    def launch(self, command, **more):
        worker = Worker(command, self.environment(**more), self.folder / f"worker-{len(self.workers)}.log")
        self.workers.append(worker)
        return worker

    def start_idle(self, *arguments, **more):
        """Start a worker, and wait until it has run a job."""
        from unijob_contract import jobs

        worker = self.start(*arguments, **more)
        jobs.note.enqueue(mark := f"idle-{uuid.uuid4()}")
        self.wait(mark)
        return worker

    def drain(self, *arguments, **more):
        worker = self.start("--burst", *arguments, **more)
        assert worker.wait() == 0, worker.log
        return worker

    def entries(self, mark=None):
        return [entry for entry in journal.read() if mark in (None, entry.mark)]

    def marks(self):
        return journal.marks()

    def wait(self, mark, count=1, seconds=40):
        """Wait until the journal has that mark so many times, and return those entries."""
        self.until(lambda: len(self.entries(mark)) >= count, seconds)
        return self.entries(mark)

    def until(self, condition, seconds=40):
        return wait_for(
            condition, seconds, lambda: "\n".join([str(self.marks()[-20:]), *(w.log for w in self.workers)])
        )

    def parked(self):
        if not self.remote:
            return list(self.adapter.parked)
        found = []
        self.adapter.sweep_parked(found.append)
        return found

    def expect_delayed(self, count, queue="default"):
        """An adapter that counts no delayed jobs also has to say that it is not drained."""
        counted = self.counts(queue).delayed
        assert counted == count if self.counts_all else counted in (count, None)
        if not counted and implements(self.adapter, TellingIfDrained):
            assert self.adapter.verdict([queue]).drained is not True

    def counts(self, queue="default"):
        return self.adapter.counts([queue])[queue]

    def close(self):
        for worker in self.workers:
            worker.kill()


class Worker:
    stop_signal = signal.SIGTERM

    def __init__(self, command, environment, log):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                env=environment,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait(self, seconds=100):
        wait_for(lambda: self.process.poll() is not None, seconds, lambda: self.log)
        return self.process.returncode

    def stop(self):
        self.process.send_signal(self.stop_signal)
        # A stock RQ worker takes a minute when its pub/sub thread reads the last reply before it is told to stop.
        assert self.wait(80) == 0, self.log

    def kill(self):
        if self.process.poll() is None:
            children = []  # RQ's work horse has a process group of its own
            with suppress(psutil.Error):
                children = psutil.Process(self.process.pid).children()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
        self.process.wait()
