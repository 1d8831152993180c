"""One measurement of one side, in a process of its own. It prints its figures as JSON."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import psutil

import work
from unijob_contract.waiting import wait_for

SLICES, SLICE_SECONDS = 12, 0.1
BULK = 5000
DRAIN_SECONDS = 1.5

side = import_module(work.SPEC["side"])
journal = Path(work.SPEC["journal"])


def noted():
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [(int(number), float(at)) for number, at in map(str.split, lines)]


@contextmanager
def worker():
    journal.unlink(missing_ok=True)
    with journal.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(side.command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield psutil.Process(process.pid)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def drain_rate(count):
    """From the first job's start, so the worker's own start is left out."""
    wait_for(noted, 120, journal.with_suffix(".log").read_text)
    while len(noted()) < count / work.STRIDE and time.time() < noted()[0][1] + DRAIN_SECONDS:
        time.sleep(0.25)
    times = [at for _, at in noted()]
    return (len(times) - 1) * work.STRIDE / (max(times) - min(times))


def analyze(url):
    """Autovacuum would do this within a minute. Without statistics, Procrastinate's own fetch is much slower."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        db.execute("analyze")


def throughput():
    side.send(1, 1)  # connects and declares
    began = time.perf_counter()
    side.send_all(BULK)
    figures = {"bulk": BULK / (time.perf_counter() - began)}
    if work.SPEC["broker"].startswith("postgresql"):
        analyze(work.SPEC["broker"])
    with worker():
        figures["drain"] = drain_rate(BULK)
    return figures


def waiting():
    """2,000 jobs that each wait: the seconds until the first starts and from then on, and the peak PSS in MiB."""
    side.send_all(2000)
    launched, peak = time.time(), 0
    with worker() as process:
        wait_for(noted, 120, journal.with_suffix(".log").read_text)
        while not peak or len(noted()) < 2000:
            time.sleep(0.5)
            peak = max(peak, sum(each.memory_full_info().pss for each in family(process)))
    began = min(at for _, at in noted()) - work.SPEC["waits"]
    return {"start": began - launched, "took": max(at for _, at in noted()) - began, "mib": peak / 2**20}


def singles():
    """Both sides in turn, in short slices, since a disk's speed changes from one second to the next."""
    sends = {name: import_module(name).send for name in (work.SPEC["side"], "direct")}
    counts, seconds = dict.fromkeys(sends, 0), dict.fromkeys(sends, 0.0)
    for turn in range(SLICES + 1):
        for name, send in sends.items():
            began, sent = time.perf_counter(), 0
            while (took := time.perf_counter() - began) < SLICE_SECONDS:
                send(sent := sent + 1, 1)
            if turn:  # the first connects
                counts[name] += sent
                seconds[name] += took
    return {name: counts[name] / seconds[name] for name in sends}


def paced():
    """The share of a rate's allowance that a backlog gets, and the most starts in any of its periods."""
    starts, per = work.SPEC["rate"]
    count = max(round(work.SPEC["seconds"] * starts / per), 5)
    with worker():
        for _ in range(count):
            side.send(0, 1)
        wait_for(lambda: len(noted()) >= count, 120, journal.with_suffix(".log").read_text)
    times = sorted(at for _, at in noted())
    most = max(bisect_left(times, at + per) - n for n, at in enumerate(times))
    return {"share": (count - 1) * per / starts / (times[-1] - times[0]), "most": most}


def chord():
    """The seconds from the call until the job after a group has run."""
    with worker():
        side.send(0, 1)
        wait_for(noted, 120)
        began = time.time()
        side.send_chord(work.SPEC["members"])
        return wait_for(lambda: noted()[1:], 600)[0][1] - began


def family(process):
    return [process, *process.children(recursive=True)]


def idle():
    with worker() as process:
        side.send(0, 1)
        wait_for(noted, 120)
        time.sleep(1)
        before, commands = sum(sum(each.cpu_times()[:2]) for each in family(process)), redis_commands()
        time.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in family(process)) - before
        commands = commands and (redis_commands() - commands - 1) / 10
        waits = []
        for n in range(2, 23):
            time.sleep(0.1 + n * 0.0071)  # out of step with any polling
            sent = time.time()
            side.send(0, 1)
            waits.append(wait_for(lambda n=n: noted()[n - 1 :])[0][1] - sent)
    return {"idle_cpu": used * 10, "start_ms": statistics.median(waits) * 1000, "commands": commands}


def redis_commands():
    """As Redis counts them, which includes those inside scripts."""
    from unijob._config.settings import settings

    client = getattr(settings().adapter, "client", None)
    return client and client.info()["total_commands_processed"]


def scale():
    """The drain rate before and beside 100,000 other jobs, and the worker's memory over a backlog of as many."""
    import unijob
    from unijob._config.settings import settings
    from unijob.adapter import Failure, Parked

    def drained(count):
        side.send_all(count)
        with worker() as process:
            speed = drain_rate(count)
            early = sum(each.memory_info().rss for each in family(process))
            while adapter.busy(["default"]):
                time.sleep(0.5)
            time.sleep(0.5)  # for the last acknowledgement
            return speed, (sum(each.memory_info().rss for each in family(process)) - early) / 2**20

    adapter = settings().adapter
    (small, _), (large, grown) = drained(10_000), drained(100_000)
    unijob.enqueue_all(side.small.using(wait=86_400).prepare(n, 1) for n in range(100_000))
    park_all(adapter, Parked.of(side.small.prepare(1, 1).envelope(), Failure("ValueError", "parked")), 100_000)
    return {"backlog_ratio": large / small, "beside_ratio": drained(10_000)[0] / small, "worker_growth_mib": grown}


def park_all(adapter, parked, count):
    with ThreadPoolExecutor(8) as threads:  # each waits for the broker's disk
        list(threads.map(adapter.park, [parked] * count))


def million():
    import unijob

    def jobs():
        for n in range(1_000_000):
            if n % 10_000 == 9_999:
                sizes.append(psutil.Process().memory_info().rss)
            yield side.small.prepare(n, 1)

    sizes = []
    unijob.enqueue_all(jobs())
    return {"producer_growth_mib": (max(sizes) - sizes[0]) / 2**20}


if __name__ == "__main__":
    trials = {each.__name__: each for each in (throughput, waiting, singles, paced, chord, idle, scale, million)}
    print(json.dumps(trials[sys.argv[1]]()))
