"""Running probes, each in a process and a namespace of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from unijob._matrix import actions
from unijob._matrix.harness import PATIENCE, NotApplicable, ProbeHarness, Silent
from unijob._matrix.probes import PROBES, TIMED, Result
from unijob._matrix.subject import OptionRefused
from unijob.errors import UnijobError

THROUGH_UNIJOB = "unijob._matrix.subject:ThroughUnijob"

_MOST_TIMED_AT_ONCE = 7  # more would crowd the machine, and show in what they measure


@dataclass(eq=False)
class Trial:
    """One probe on one subject. `spec` holds what the subject needs; `name` is the namespace that it may use."""

    probe: str
    spec: dict[str, Any] = field(repr=False)
    subject: str = THROUGH_UNIJOB
    name: str = field(default_factory=lambda: f"probe-{os.urandom(6).hex()}")
    result: Result = field(default_factory=dict)
    supplied: list[str] = field(default_factory=list)


def run_all(trials: Sequence[Trial], *, lanes: int, on_done: Callable[[], object] = lambda: None) -> None:
    """Fill in each trial's result. However this ends, no worker outlives it."""
    running: list[subprocess.Popen[str]] = []
    starting, cancelled = threading.Lock(), threading.Event()

    def run(trial: Trial) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            spec = trial.spec | {"probe": trial.probe, "subject": trial.subject, "name": trial.name, "folder": folder}
            environment = {name: value for name, value in os.environ.items() if not name.startswith("UNIJOB_")}
            with starting:
                if cancelled.is_set():
                    return
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "unijob._matrix.runner"],
                    env=environment | {actions.SPEC: json.dumps(spec)},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
                running.append(process)
            errors = process.communicate()[1]
            if process.returncode:
                raise UnijobError(f"The probe {trial.probe} could not run: {errors.strip()[-2000:]}")
            trial.result, trial.supplied = json.loads(Path(folder, "result").read_text())
        on_done()

    timed = [trial for trial in trials if trial.probe in TIMED]
    others = [trial for trial in trials if trial.probe not in TIMED]
    for batch, width in ((timed, min(lanes, _MOST_TIMED_AT_ONCE)), (others, lanes)):
        with ThreadPoolExecutor(width) as threads:
            try:
                list(threads.map(run, batch))
            except BaseException:
                with starting:
                    cancelled.set()
                for process in running:
                    process.terminate()
                raise


def _main() -> None:
    spec = actions.spec()
    folder, subject = Path(spec["folder"]), resolve_name(spec["subject"])()
    bench = ProbeHarness(subject, folder, spec.get("patience", PATIENCE))

    signal.signal(signal.SIGTERM, lambda number, frame: threading.Thread(target=bench.abandon).start())
    try:
        result = PROBES[spec["probe"]](bench)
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
    _main()
