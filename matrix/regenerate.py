"""Measures every set-up on private servers, and rewrites the results, compat_matrix.md and the README's table.

With words as arguments, only the rows whose set-up and view contain them all are measured again; a word that
names a probe picks that. With `--render`, nothing is.
"""

import itertools
import json
import os
import platform
import re
import sqlite3
import sys
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from set_ups import DJANGO, LOCAL, OWN_STORE, POOL_PROBES, SET_UPS
from support.servers import HastyRabbitMQ, RabbitMQ, Redis
from unijob._cli.common import progress
from unijob._config.adapters import open_url
from unijob._matrix import tables
from unijob._matrix.probes import PROBES
from unijob._matrix.runner import Trial, run_all

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "unijob/_matrix/results.json"
MACHINE = f"{platform.system()} ({platform.machine()}, {os.cpu_count()} cores)"
README_TABLE = re.compile(r"^\| Set-up \| View .*\n(?:\|.*\n)*", re.MULTILINE)


class RoomyRedis(Redis):
    extra = ("--databases", "2000")


class Lab:
    def __init__(self, folder, stack):
        self.folder = folder
        self.redis = stack.enter_context(RoomyRedis(folder / "redis"))
        self.rabbitmq = stack.enter_context(RabbitMQ(folder / "rabbitmq"))
        self.hasty = stack.enter_context(HastyRabbitMQ(folder / "hasty"))
        self._numbers = itertools.count(1)

    def trial(self, set_up, view, probe, tuning=()):
        number, scaled = next(self._numbers), probe == "long_delay"
        broker = {
            "redis": f"{self.redis.url.removesuffix('/0')}/{number}",
            "amqp": (self.hasty if scaled else self.rabbitmq).url,
            "sqlite": "sqlite",
        }[set_up.broker]
        if view == "URL":
            location = f"sqlite:///{self.folder}/{number}.db" if broker == "sqlite" else broker
            return Trial(probe, {"url": f"{set_up.host}+{location}"} | dict(tuning))
        spec = {
            "host": set_up.host,
            "broker": broker,
            "own_queues": set_up.broker == "amqp",
            "short_redelivery": scaled,
        }
        spec |= dict(tuning) | ({"attach": ["unijob._matrix.jobs"]} if view == "attached" else {})
        trial = Trial(probe, spec, f"subjects:{view.capitalize()}")
        if (set_up.host, set_up.broker) == ("dramatiq", "amqp"):
            spec["ticks_on"] = f"{trial.name}-default"
        return trial

    def versions(self):
        found = {
            name: version(name.lower())
            for name in ("unijob", "Celery", "kombu", "RQ", "Dramatiq", "Huey", "Django", "django-tasks-db")
        }
        with open_url(f"celery+{self.rabbitmq.url}", None).pool.acquire() as connection:
            rabbitmq = ".".join(map(str, connection.server_version))
        servers = {"Redis": self.redis.client().info()["redis_version"], "RabbitMQ": rabbitmq}
        return found | servers | {"SQLite": sqlite3.sqlite_version, "Python": platform.python_version()}


def plan(lab):
    """Each row's heading, its trials by probe, and its trials of settings."""
    for set_up in [*SET_UPS, DJANGO]:
        for view in ("alone", "attached", "URL")[: 2 if set_up is DJANGO else 3]:
            mends = {} if view == "URL" else set_up.mends | getattr(set_up, f"{view}_mends")
            if view != "alone" and (set_up.broker == "amqp" or set_up is DJANGO):
                mends |= OWN_STORE
            stock = {probe: lab.trial(set_up, view, probe) for probe in PROBES}
            mended = {probe: (name, lab.trial(set_up, view, probe, tuning)) for probe, (name, tuning) in mends.items()}
            yield (set_up.title, view, None), stock, mended
            for pool, tuning in set_up.pools.items() if view != "URL" else ():
                yield (set_up.title, view, pool), {p: lab.trial(set_up, view, p, tuning) for p in POOL_PROBES}, {}
    for title, url in LOCAL.items():
        yield (title, "URL", None), {probe: Trial(probe, {"url": url}) for probe in PROBES}, {}


def only(probes, by_probe):
    return {probe: each for probe, each in by_probe.items() if probe in probes}


def measure(words):
    rows = {(row["set_up"], row["view"], row["pool"]): row for row in tables.shipped()["rows"]} if words else {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        lab = Lab(Path(folder), stack)
        versions = lab.versions()
        probes, words = PROBES.keys() & words or PROBES.keys(), set(words) - PROBES.keys()
        planned = [(heading, only(probes, stock), only(probes, mended)) for heading, stock, mended in plan(lab)]
        chosen = [each for each in planned if all(word.lower() in str(each[0]).lower() for word in words)]
        trials = [trial for _, stock, mended in chosen for trial in [*stock.values(), *(t for _, t in mended.values())]]
        trials.sort(key=lambda trial: list(PROBES).index(trial.probe))  # the slow ones first
        with progress("Measuring", len(trials)) as advance:
            run_all(trials, lanes=14, on_done=advance)
    for heading, stock, mended in chosen:
        row = rows.setdefault(heading, dict(zip(("set_up", "view", "pool"), heading, strict=True)))
        if "timeout" in stock:
            row["supplied"] = stock["timeout"].supplied
        row.setdefault("results", {}).update({probe: trial.result for probe, trial in stock.items()})
        row["mended"] = only(PROBES.keys() - probes, row.get("mended", {})) | {
            probe: {"setting": name, "result": trial.result} for probe, (name, trial) in mended.items()
        }
    data = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": MACHINE,
        "versions": versions,
        "rows": [rows[heading] for heading, _, _ in planned],
    }
    # A refusal names the private server that it came from, which means nothing later.
    RESULTS.write_text(re.sub(r"\w+\+\w+://[^\s\"]*(?= cannot)", "its broker", json.dumps(data, indent=1)) + "\n")


def render():
    data = tables.shipped()
    (ROOT / "compat_matrix.md").write_text(tables.markdown(data))
    readme = ROOT / "README.md"
    readme.write_text(README_TABLE.sub(tables.first_table(data), readme.read_text()))


if __name__ == "__main__":
    if sys.argv[1:] != ["--render"]:
        if not (Redis.program and RabbitMQ.program):
            sys.exit("The matrix needs the programs redis-server and rabbitmq-server.")
        if sys.version_info < (3, 12):
            sys.exit("The matrix needs Python 3.12 or later, for django.tasks.")
        measure(sys.argv[1:])
    render()
