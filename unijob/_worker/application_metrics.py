"""The application's own Prometheus metrics, which its jobs count in the job processes.

Those processes keep their values in files, by prometheus_client's multiprocess mode, so a kill loses nothing. That mode
names the files by process id, and a worker that replaces its processes would collect them without end. So each process
locks the lowest number that is free instead, and counts on in the files of the one that had it before.
"""

import fcntl
import os
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, Metric, values
from prometheus_client.multiprocess import MultiProcessCollector

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_ADDED_UP = ("counter", "histogram", "summary")
_READINGS = 3


@contextmanager
def metrics_folder() -> Iterator[str]:
    """The application's, if it has chosen the multiprocess mode itself."""
    if folder := os.environ.get(_FOLDER_VARIABLE):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="unijob-metrics-", ignore_cleanup_errors=True) as folder:
        yield folder


def count_in(folder: str) -> None:
    """Call it in a job process, before the application is loaded."""
    name = _take_a_name(Path(folder))
    _delete_gauges(Path(folder), name)
    own_pid = os.getpid()

    def identifier() -> str | int:
        """A process that a job forks must not write to the same files."""
        pid = os.getpid()
        return name if pid == own_pid else pid

    os.environ[_FOLDER_VARIABLE] = folder
    values.ValueClass = values.MultiProcessValue(identifier)  # type: ignore[no-untyped-call]


class AllMetrics:
    """A collector of the worker's metrics, and of the application's in the main process and the job processes."""

    def __init__(self, workers_own: CollectorRegistry, folder: str) -> None:
        self._workers_own = workers_own
        self._folder = Path(folder)
        self._files = MultiProcessCollector(None, folder)  # type: ignore[no-untyped-call]
        self._main_is_in_the_files = bool(os.environ.get(_FOLDER_VARIABLE))

    def collect(self) -> Iterable[Metric]:
        families = {family.name: family for family in self._read_files()}
        # The main process has loaded the application too, and calls its listeners.
        for family in REGISTRY.collect():
            if family.name not in families:
                families[family.name] = family
            elif not self._main_is_in_the_files:
                _add(families[family.name], family)
        for family in self._workers_own.collect():
            families[family.name] = family
        return families.values()

    def _read_files(self) -> list[Metric]:
        for lock_file in self._folder.glob("job*.lock"):
            descriptor = _lock(self._folder, lock_file.stem)
            if descriptor is not None:  # so its process has ended
                _delete_gauges(self._folder, lock_file.stem)
                os.close(descriptor)
        for _ in range(_READINGS - 1):
            try:
                return list(self._files.collect())  # type: ignore[no-untyped-call]
            except (FileNotFoundError, struct.error):  # a process that starts deletes some files, and makes others
                time.sleep(0.01)
        return list(self._files.collect())  # type: ignore[no-untyped-call]


def _add(total: Metric, of_main: Metric) -> None:
    """Add what the main process has counted. Gauges are not added up: each process's has a `pid` label."""
    if total.type not in _ADDED_UP:
        if any("pid" in sample.labels for sample in total.samples):
            total.samples += [sample._replace(labels=sample.labels | {"pid": "main"}) for sample in of_main.samples]
        return
    samples = {(sample.name, frozenset(sample.labels.items())): sample for sample in total.samples}
    for sample in of_main.samples:
        key = sample.name, frozenset(sample.labels.items())
        if key in samples:
            samples[key] = sample._replace(value=sample.value + samples[key].value)
        elif not sample.name.endswith("_created"):
            samples[key] = sample
    total.samples = list(samples.values())


def _take_a_name(folder: Path) -> str:
    """The lock on that name is held until this process ends."""
    number = 0
    while _lock(folder, f"job{number}") is None:
        number += 1
    return f"job{number}"


def _lock(folder: Path, name: str) -> int | None:
    """The descriptor that holds the lock, or None if a living process has it."""
    descriptor = os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _delete_gauges(folder: Path, name: str) -> None:
    """Those that tell the state of one process end with it."""
    for mode in ("all", "live*"):
        for file in folder.glob(f"gauge_{mode}_{name}.db"):
            file.unlink(missing_ok=True)
