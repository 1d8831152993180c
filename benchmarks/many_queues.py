"""What a job costs Redis and its worker among 1,000 queues, half of them once paused, against among ten."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

import unijob
from costs import Cost

JOBS = 6000
# They stand so far from both ends of the backlog that the worker's start, and its last looks, are left out.
FIRST_MARK, LAST_MARK = 0.1, 0.9

if "UNIJOB_URL" in os.environ:  # in the worker
    unijob.configure(os.environ["UNIJOB_URL"], queues=["tenant-*"])


@unijob.job(name="mark")
def mark(file):
    if file:
        Path(file).touch()


def costs(bench):
    url = f"huey+{bench.redis.url}"  # whose own work on a job is the least, so that the queues' share shows most
    unijob.configure(url, queues=["tenant-*"])
    for spread, backlog in [(False, "with a backlog on one"), (True, "with a backlog on all")]:
        few, many = (_measure(bench, url, count, spread) for count in (10, 1000))
        for place, unit in enumerate(["µs of Redis", "µs of the worker"]):
            case = f"A job among queues of which half were once paused, {backlog}"
            yield Cost(case, unit, ("10 queues", few[place]), ("1,000 queues", many[place]))


def _measure(bench, url, count, spread):
    """The CPU time of Redis and of the worker's processes, in µs a job."""
    client, queues = bench.redis.client(), [f"tenant-{n}" for n in range(count)]
    client.flushall()
    unijob.pause("spare", *queues[::2])  # one that stays paused keeps the others' history in the store
    unijob.resume(*queues[::2])

    jobs = bench.size(JOBS)
    marks = {int(jobs * share): bench.folder / f"mark-{count}-{spread}-{share}" for share in (FIRST_MARK, LAST_MARK)}
    unijob.enqueue_all(
        mark.using(queue=queues[n % count] if spread else queues[-1]).prepare(str(marks.get(n, "")))
        for n in range(jobs)
    )
    command = [sys.executable, "-m", "unijob", "worker", "-A", "many_queues", "-c", "1", "-q", ",".join(queues)]
    options = {"cwd": Path(__file__).parent, "env": os.environ | {"UNIJOB_URL": url}, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as worker:
        try:
            before, after = (_cpu_seconds_at(file, client, worker) for file in marks.values())
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
    between = max(marks) - min(marks)
    return [(end - start) / between * 1e6 for start, end in zip(before, after, strict=True)]


def _cpu_seconds_at(file, client, worker):
    while not file.exists():
        assert worker.poll() is None, "the worker has ended"
        time.sleep(0.002)
    server, parent = client.info("cpu"), psutil.Process(worker.pid)
    used = [process.cpu_times() for process in [parent, *parent.children(recursive=True)]]
    return server["used_cpu_sys"] + server["used_cpu_user"], sum(each.user + each.system for each in used)
