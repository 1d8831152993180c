"""What limits and rates cost: when they never bind, when they meet, and with many keys.

The workers load this module too, and `WAITING_URL` tells them where to.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import redis

import unijob
from costs import Cost
from unijob import Limit, Rate

SECONDS = 0.1  # that a job of the first case waits, as for a request
PATIENCE = 120


def configure(url, prefix):
    global counters  # noqa: PLW0603
    counters = redis.Redis.from_url(url)
    unijob.configure(f"huey+{url}", queue_prefix=prefix)


def work(seconds):
    time.sleep(seconds)
    counters.incr("runs")


@unijob.job(name="plain")
def plain(seconds):
    work(seconds)


@unijob.job(name="limited", limit=Limit(to=50))
def limited(seconds):
    work(seconds)


@unijob.job(name="limited_for_four", limit=Limit(to=200))
def limited_for_four(seconds):
    work(seconds)


@unijob.job(name="both", limit=Limit(), rate=Rate(100))
def both(seconds):
    work(seconds)


@unijob.job(name="hourly", rate=Rate(1, per=3600, key=lambda key: key))
def hourly(key):
    work(0)


def count_blocked(event):
    if event.name == "blocked":
        counters.incr("blocked")


if "WAITING_URL" in os.environ:
    configure(os.environ["WAITING_URL"], os.environ["WAITING_PREFIX"])
    unijob.subscribe(count_blocked)


def count(name):
    return int(counters.get(name) or 0)


def wait_for(name, wanted):
    give_up = time.monotonic() + PATIENCE
    while count(name) < wanted:
        if time.monotonic() > give_up:
            raise TimeoutError(f"There were {count(name)} of {wanted} {name} after {PATIENCE} s.")
        time.sleep(0.005)


@contextmanager
def workers(bench, number, threads):
    """Start workers on an empty Redis, and wait until each has loaded its jobs."""
    url, prefix = bench.redis.url, f"w{time.time_ns()}"
    configure(url, prefix)
    counters.flushall()
    environment = os.environ | {"WAITING_URL": url, "WAITING_PREFIX": prefix}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(each).absolute()) for each in sys.path if each)
    command = [sys.executable, "-m", "unijob", "worker", "-A", "waiting", "-c", "1", "-t", str(threads)]
    started = [
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(number)
    ]
    try:
        # They are all up once a job for every thread takes no longer than one.
        while drain([plain.prepare(1)] * (number * threads)) > 1.9:
            pass
        yield
    finally:
        for worker in started:
            worker.terminate()
        for worker in started:
            worker.wait()


def drain(calls):
    """Return the seconds from the send of these calls until all have run."""
    counters.delete("runs", "blocked")
    began = time.monotonic()
    unijob.enqueue_all(calls)
    wait_for("runs", len(calls))
    return time.monotonic() - began


def a_limit_that_never_binds(bench, number, job):
    size = bench.size(300) * number
    with workers(bench, number, 50):
        times = {plain: [], job: []}
        for _ in range(1 if bench.quick else 3):
            for each, measured in times.items():
                measured.append(drain([each.prepare(SECONDS)] * size))
    who = "a worker" if number == 1 else f"{number} workers"
    return Cost(
        f"{size:,} jobs of {SECONDS:g} s on {who} with `-t 50`",
        "seconds",
        ("with no limit", round(min(times[plain]), 2)),
        (f"under a `Limit(to={50 * number})`", round(min(times[job]), 2)),
    )


def a_limit_with_a_rate(bench):
    figures = []
    with workers(bench, 1, 8):
        for size in (bench.size(40), bench.size(400)):
            # Every third job outlasts the rate's interval, so that now the limit binds and now the rate.
            drain([both.prepare(0.03 if n % 3 == 0 else 0) for n in range(size)])
            figures.append((f"a backlog of {size:,}", round(count("blocked") / size, 2)))
    return Cost("A limit with a rate", "times blocked for each run", *figures)


def commands_so_far():
    return counters.info("stats")["total_commands_processed"]


def keys_that_wait(bench):
    figures, seconds = [], 1 if bench.quick else 8
    with workers(bench, 1, 8):
        known = 0
        for size in (bench.size(100), bench.size(1000)):
            counters.delete("blocked")
            # Of each key's jobs, one runs, one is on its way back for an hour, and one stays in the store.
            unijob.enqueue_all(hourly.prepare(key) for key in range(known, size) for _ in range(3))
            wait_for("blocked", 2 * (size - known))
            known, before = size, commands_so_far()
            time.sleep(seconds)
            figures.append((f"{size:,} keys", round((commands_so_far() - before) / seconds, 1)))
    return Cost("Keys that wait under `Rate(1, per=3600)`, beside an idle worker", "Redis commands a second", *figures)


def costs(bench):
    yield a_limit_that_never_binds(bench, 1, limited)
    yield a_limit_that_never_binds(bench, 4, limited_for_four)
    yield a_limit_with_a_rate(bench)
    yield keys_that_wait(bench)
