"""Running probes, each in a process and a namespace of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from unijob._matrix import actions
from unijob._matrix.harness import PATIENCE, NotApplicable, ProbeHarness, Silent
from unijob._matrix.probes import PROBES, TIMED, Result
from unijob._matrix.subject import OptionRefused
from unijob._matrix.together import TOGETHER, together
from unijob.errors import UnijobError

THROUGH_UNIJOB = "unijob._matrix.subject:ThroughUnijob"

_MOST_TIMED_AT_ONCE = 7  # more would crowd the machine, and show in what they measure
_BUSY = 85  # percent of all cores
_LONGEST_PAUSE = 1.5  # seconds; a machine that is busy with other work must not hold the run up for ever


@dataclass(eq=False)
class Trial:
    """One probe on one subject. `spec` holds what the subject needs; `name` is the namespace that it may use."""

    probe: str
    spec: dict[str, Any] = field(repr=False)
    subject: str = THROUGH_UNIJOB
    name: str = field(default_factory=lambda: f"probe-{os.urandom(6).hex()}")
    environment: dict[str, str] = field(default_factory=dict)
    result: Result = field(default_factory=dict)
    supplied: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the probe could not run."""


def start_afresh(environment: dict[str, str], folder: str) -> subprocess.Popen[str]:
    """Start a probe in a new interpreter."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "unijob._matrix.runner"],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_all(
    trials: Sequence[Trial],
    *,
    lanes: int,
    on_done: Callable[[], object] = lambda: None,
    long_run: bool = False,
    start: Callable[[dict[str, str], str], subprocess.Popen[str]] = start_afresh,
) -> None:
    """Fill in each trial's result. However this ends, no worker outlives it.

    A trial computes while its processes start, and then mostly waits. So a long run has many lanes, and starts a trial
    whenever a core is free. It also goes on after a probe that could not run, whose trial gets an `error`.
    """
    running: list[subprocess.Popen[str]] = []
    starting, cancelled = threading.Lock(), threading.Event()
    pacing = threading.Lock()

    def run(trial: Trial) -> None:
        if long_run:
            with pacing:
                _wait_for_a_free_core(cancelled)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            spec = trial.spec | {"probe": trial.probe, "subject": trial.subject, "name": trial.name, "folder": folder}
            environment = {name: value for name, value in os.environ.items() if not name.startswith("UNIJOB_")}
            with starting:
                if cancelled.is_set():
                    return
                process = start(environment | trial.environment | {actions.SPEC: json.dumps(spec)}, folder)
                running.append(process)
            errors = process.communicate()[1]
            if not Path(folder, "result").exists():
                trial.error = f"The probe {trial.probe} could not run: {errors.strip()[-2000:]}"
            else:
                trial.result, trial.supplied = json.loads(Path(folder, "result").read_text())
        if trial.error and not long_run:
            raise UnijobError(trial.error)
        on_done()

    if long_run:  # the pace keeps the machine from being crowded
        batches = [(list(trials), lanes)]
    else:
        timed = [trial for trial in trials if trial.probe in TIMED]
        others = [trial for trial in trials if trial.probe not in TIMED]
        batches = [(timed, min(lanes, _MOST_TIMED_AT_ONCE)), (others, lanes)]
    for batch, width in batches:
        with ThreadPoolExecutor(width) as threads:
            try:
                list(threads.map(run, batch))
            except BaseException:
                with starting:
                    cancelled.set()
                for process in running:
                    process.terminate()
                raise


def _wait_for_a_free_core(cancelled: threading.Event) -> None:
    give_up = time.monotonic() + _LONGEST_PAUSE
    while not cancelled.is_set() and time.monotonic() < give_up:
        if psutil.cpu_percent(interval=0.1) < _BUSY:
            return


def run_probe() -> None:
    """Run the probe that the environment describes, and write its result."""
    spec = actions.spec()
    folder, subject = Path(spec["folder"]), resolve_name(spec["subject"])()
    bench = ProbeHarness(subject, folder, spec.get("patience", PATIENCE))

    signal.signal(signal.SIGTERM, lambda number, frame: threading.Thread(target=bench.abandon).start())
    try:
        result = (PROBES | {TOGETHER: together})[spec["probe"]](bench)
    except OptionRefused as refusal:
        result = {"refused": str(refusal)}
    except NotApplicable:
        result = {"applies": False}
    except Silent:
        result = {"silent": True}
    finally:
        bench.close()
    (folder / "result").write_text(json.dumps([result, subject.supplied()]))


if __name__ == "__main__":
    run_probe()
