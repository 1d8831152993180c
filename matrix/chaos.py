"""Kills and pauses workers, and restarts and fills brokers, at seeded moments, and counts what becomes of the jobs.

From a URL, jobs with several features at once run among them (`mixing.py`), with cancels and pauses.

Run by itself, it does so on every set-up, alone, attached and from a URL, and rewrites the matrix's last table.
"""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import click
import psutil

import live_move
from regenerate import RESULTS, render
from set_ups import SET_UPS, SetUp
from subjects import Alone, Attached
from support.servers import PostgreSQL, RabbitMQ, Redis
from unijob._cli.common import progress
from unijob._matrix.actions import SPEC
from unijob._matrix.harness import ProbeHarness
from unijob._matrix.subject import ThroughUnijob

WORKERS = 2
THREADED = "URL, -t 8"
VIEWS = ["alone", "attached", "URL", THREADED]
ON_POSTGRESQL = SetUp("Procrastinate, PostgreSQL", "procrastinate", "postgresql")


@dataclass(frozen=True)
class Plan:
    jobs: int = 2000
    kills: int = 30
    restarts: int = 2
    seed: int = 1
    window: float = 40
    faults: bool = True
    """Whether the broker is also full and read-only for a while, and a worker is paused."""
    fault_length: float = 25
    threads: int = 1
    """For `unijob worker -t`."""


def measure(name, view, plan):
    """In a process of its own, since a subject configures the process that it is in."""
    command = [sys.executable, __file__, "--one", json.dumps([name, view, asdict(plan)])]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"The chaos run on {name}, {view} broke down:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


class Run:
    def __init__(self, bench, server, plan, commits):
        self.commits = commits
        self.bench = bench
        self.server = server
        self.plan = plan
        self.chance = random.Random(plan.seed)
        self.restarts = 0
        self.producer = None
        self.flows = 0
        # Its jobs are declared only once the subject has configured this process.
        self.mixer = import_module("mixing").Mixer(persist) if commits else None

    def storm(self):
        events = [self.kill] * (self.plan.kills - 1) + [self.kill_during_the_last_job]
        for number in range(self.plan.restarts if self.server else 0):
            events.insert((number + 1) * len(events) // (self.plan.restarts + 1), self.restart)
        for fault in (self.fill, self.refuse_writes, self.pause) if self.plan.faults else ():
            events.insert(self.chance.randrange(1, len(events)), fault)
        for step, event in enumerate(events):
            for number in range(step, self.plan.jobs - 1, len(events)):
                self.send(number)
            if self.commits:
                self.send_with_features(step)
            self.watch(self.chance.uniform(0.3, 1.2) if event in (self.kill, self.restart) else 0.1)
            event()
            if self.commits and step % 2:
                self.replace_the_producer()
        if self.producer:
            self.await_a_commit()
            self.producer.kill()

    def send_with_features(self, step):
        if step % 8 == 2:
            self.mixer.cancel_and_pause(self.watch)
        self.mixer.send(step)
        for _ in range(3):
            persist(import_module("committing").send_a_flow, self.flows)
            self.flows += 1

    def await_a_commit(self):
        """On a busy machine, a producer takes seconds to start."""
        self.watch(30, until=lambda: self.query(f"select 1 from orders where mark like 'order-{self.producer.pid}-%'"))

    def replace_the_producer(self):
        if self.producer:  # it is killed while a row waits in its outbox, if one shows soon
            self.await_a_commit()
            give_up = time.monotonic() + 2
            while not self.query("select 1 from unijob_outbox") and time.monotonic() < give_up:
                pass
            self.producer.kill()
            self.producer.wait()
        self.producer = subprocess.Popen([sys.executable, "-m", "committing"], stderr=subprocess.DEVNULL)

    def query(self, sql):
        with closing(sqlite3.connect(self.bench.folder / "orders.sqlite")) as db, suppress(sqlite3.OperationalError):
            return {value for (value,) in db.execute(sql)}
        return set()

    def orders(self):
        """Those that were committed, and those whose job has run."""
        return self.query("select mark from orders"), {mark for mark in self.bench.marks() if mark.startswith("order-")}

    def send(self, number):
        flaky, delayed = number % 5 == 1, number % 5 == 2
        options = {"attempts": 3 if flaky else None, "delay": self.chance.uniform(0.5, 5) if delayed else None}
        persist(partial(self.bench.send, "flaky" if flaky else "brief", str(number), **options))

    def watch(self, seconds, until=lambda: False):
        """Let time pass, replacing dead workers."""

        def look():
            while sum(worker.poll() is None for worker in self.bench.workers) < WORKERS:
                self.bench.start()
            return until()

        return self.bench.wait(look, seconds)

    def kill(self):
        """Strike the worker that ran a job last, so that the kills land among running jobs."""
        how, seen = self.chance.choice(["job", "main", "all"]), len(self.bench.journal())
        self.watch(6, until=lambda: len(self.bench.journal()) > seen)
        time.sleep(self.chance.uniform(0, 0.05))
        self.strike(how, self.bench.journal()[-1].pid if self.bench.journal() else None)

    def kill_during_the_last_job(self):
        """The other jobs are so brief that every kill may fall between two of them. This one takes seconds."""
        mark = str(self.plan.jobs - 1)
        persist(partial(self.bench.send, "work", mark))

        def processes():
            return [entry.pid for entry in self.bench.journal() if entry.mark == mark]

        self.watch(self.plan.window, until=processes)
        self.strike("all", next(iter(processes()), None))

    def strike(self, how, job):
        """Kill the process with the id `job`, its worker's main process, or all of that worker's processes."""
        living = [worker for worker in self.bench.workers if worker.poll() is None]
        families = {worker: _family(worker.pid) for worker in living}
        worker = next((each for each in living if job in families[each]), living[0] if living else None)
        if worker:
            # A worker that forks for each job has moved on to another child by now.
            runner = job if job in families[worker] else families[worker][-1]
            for pid in {"job": [runner], "main": [worker.pid], "all": families[worker]}[how]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def restart(self):
        self.restarts += 1
        with self.server.stopped(signal.SIGTERM if self.restarts % 2 else signal.SIGKILL):
            self.watch(1)

    def fill(self):
        """Redis is above maxmemory, or RabbitMQ has a memory alarm."""
        if isinstance(self.server, Redis | RabbitMQ):
            with self.server.full():
                self.watch(self.plan.fault_length)

    def refuse_writes(self):
        """Redis is a replica, PostgreSQL is read-only, or the SQLite file is locked."""
        if isinstance(self.server, Redis | PostgreSQL):
            with self.server.read_only():
                self.watch(self.plan.fault_length)
        elif not self.server:
            file = next(self.bench.folder.glob("*.db"))
            with closing(sqlite3.connect(file, timeout=30)) as db:
                db.execute("begin immediate")
                self.watch(self.plan.fault_length)

    def pause(self):
        """One worker is suspended with all its processes, as a virtual machine may be."""
        self.watch(0)
        family = _family(next(each for each in reversed(self.bench.workers) if each.poll() is None).pid)
        for number, seconds in ((signal.SIGSTOP, self.plan.fault_length), (signal.SIGCONT, 0)):
            for pid in family:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
            self.watch(seconds)

    def settle(self):
        """Wait until all have finished, or nothing has run for the whole window."""
        while True:
            seen = len(self.bench.journal())
            self.watch(self.plan.window, until=lambda seen=seen: len(self.bench.journal()) > seen or self.is_done())
            if self.is_done() or len(self.bench.journal()) == seen:
                break
            self.watch(1)
        self.watch(6)  # duplicates come last

    def is_done(self):
        return not self.missing() and not (self.mixer and self.mixer.missing(self.bench.journal()))

    def missing(self):
        committed, run = self.orders()
        finished = {mark for mark in self.bench.marks() if mark.endswith("finished")}
        flows = self.flows - len({mark for mark in self.bench.marks() if mark.endswith(" right")})
        return self.plan.jobs - len(finished) + len(committed - run) + flows

    def report(self):
        history = defaultdict(list)
        for entry in self.bench.journal():
            number, _, event = entry.mark.partition(" ")
            if number == "mixed":
                continue
            event = "finished" if number.startswith(("order-", "flow-")) else event
            history[number].append((event or "began", entry.at))
        gaps = [b[1] - a[1] for each in history.values() for a, b in pairwise(each) if a[0] == b[0] == "began"]
        never_back = sum(each[-1][0] == "began" for each in history.values())
        stranded = min(sum(self.bench.subject.remains()), self.missing())
        committed, run = self.orders()
        return {
            "committed": len(committed),
            "flows": self.flows,
            "mixed": self.mixer.calls if self.mixer else 0,
            "breaches": self.mixer.breaches(self.bench.journal()) if self.mixer else [],
            "rolled_back_but_run": len(run - committed),
            "lost": self.missing() - stranded,
            "stranded": stranded,
            "duplicated": sum([event for event, _ in each].count("finished") > 1 for each in history.values()),
            "cut_off": len(gaps) + never_back,
            "recovery": round(max(gaps), 1) if gaps else None,
        }


def persist(send, *args):
    """Only a job that was accepted can be lost."""
    give_up = time.monotonic() + 30
    while True:
        try:
            return send(*args)
        except Exception:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.2)


def _family(pid):
    with suppress(psutil.NoSuchProcess):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return [pid]


def run_one(name, view, plan):
    host, _, broker = name.partition("+")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        kind = {"redis": Redis, "amqp": RabbitMQ, "postgresql": PostgreSQL}.get(broker)
        server = kind and stack.enter_context(kind(Path(folder, "server")))
        spec = {"name": "chaos", "folder": folder, "host": host, "broker": server.url if server else "sqlite"}
        if view == "URL":
            spec["url"] = f"{host}+{server.url if server else f'sqlite:///{folder}/jobs.db'}"
            spec["own_store"] = broker == "amqp"
        elif view == "attached":
            spec["attach"] = ["unijob._matrix.jobs"]
        elif host == "rq":
            spec["flags"] = ["--with-scheduler"]
        os.environ[SPEC] = json.dumps(spec)
        bench = ProbeHarness({"URL": ThroughUnijob, "attached": Attached, "alone": Alone}[view](), Path(folder))
        stack.callback(bench.close)
        if view == "URL":  # so that the workers relay its outbox, and know the mixed jobs
            command = bench.subject.command
            more = ["-A", "committing", "-A", "mixing", "-t", str(plan.threads)]
            bench.subject.command = lambda queues: [*command(queues), *more]
        run = Run(bench, server, plan, commits=view == "URL")
        stack.callback(lambda: run.producer and run.producer.kill())
        run.storm()
        run.settle()
        bench.close()  # RabbitMQ counts a message only once no worker holds it
        time.sleep(1)
        return run.report()


@click.command()
@click.option("--jobs", default=Plan.jobs)
@click.option("--kills", default=Plan.kills)
@click.option("--restarts", default=Plan.restarts)
@click.option("--seed", default=Plan.seed)
@click.option("--view", "views", multiple=True, type=click.Choice(VIEWS), help="Measure only this view again.")
@click.option("--one", hidden=True)
def main(one, views, **options):
    if one:
        name, view, plan = json.loads(one)
        print(json.dumps(run_one(name, view, Plan(**plan))))
        return
    plan, file = Plan(**options), RESULTS.with_name("chaos.json")
    pairs = [(set_up, view) for set_up in SET_UPS for view in VIEWS]
    pairs += [(ON_POSTGRESQL, view) for view in ("URL", THREADED)]
    to_measure = [pair for pair in pairs if not views or pair[1] in views]

    def row(pair):
        set_up, view = pair
        if views and view not in views:
            return next(
                each
                for each in json.loads(file.read_text())["rows"]
                if (each["set_up"], each["view"]) == (set_up.title, view)
            )
        how = ("URL", replace(plan, threads=8)) if view == THREADED else (view, plan)
        result = measure(f"{set_up.host}+{set_up.broker}", *how)
        advance()
        return {"set_up": set_up.title, "view": view, **result}

    with progress("Chaos", len(to_measure)) as advance, ThreadPoolExecutor(7) as threads:
        rows = list(threads.map(row, pairs))
    data = asdict(plan) | {"unijob": version("unijob"), "date": f"{datetime.now(UTC):%Y-%m-%d}", "rows": rows}
    file.write_text(json.dumps(data, indent=1) + "\n")
    render()
    if any(each["lost"] or each["stranded"] or each["rolled_back_but_run"] for each in rows if "URL" in each["view"]):
        sys.exit("unijob lost or stranded a job; see compat_matrix.md.")
    if breaches := [f"{each['set_up']}, {each['view']}: {it}" for each in rows for it in each.get("breaches", [])]:
        sys.exit("\n".join(["Features did not hold together:", *breaches]))
    if not views:
        live_move.main()


if __name__ == "__main__":
    main()
