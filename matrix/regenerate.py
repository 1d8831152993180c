"""Measures every set-up on private servers, and rewrites the results and the pages that show them.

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

import psycopg

import pages
from set_ups import DJANGO, LOCAL, ONLY_HOSTS, OWN_STORE, POOL_PROBES, RACING, SET_UPS
from support.servers import SQS, HastyRabbitMQ, PostgreSQL, RabbitMQ, Redis
from unijob._cli.common import progress
from unijob._config.adapters import open_url
from unijob._matrix import tables
from unijob._matrix.cells import severity
from unijob._matrix.probes import PROBES
from unijob._matrix.runner import Trial, run_all

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "unijob/_matrix/results.json"
MACHINE = f"{platform.system()} ({platform.machine()}, {os.cpu_count()} cores)"


class RoomyRedis(Redis):
    extra = ("--databases", "5000")


class Lab:
    def __init__(self, folder, stack):
        self.folder = folder
        self.redis = stack.enter_context(RoomyRedis(folder / "redis"))
        self.rabbitmq = stack.enter_context(RabbitMQ(folder / "rabbitmq"))
        self.hasty = stack.enter_context(HastyRabbitMQ(folder / "hasty"))
        self.sqs = stack.enter_context(SQS(folder / "sqs"))
        self.postgresql = stack.enter_context(PostgreSQL(folder))
        self._numbers = itertools.count(1)
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    def trials(self, set_up, view, probe, tuning=()):
        return [self.trial(set_up, view, probe, tuning) for _ in range(repeats(probe))]

    def prepare(self, trial):
        if (url := trial.spec.get("broker", "")).startswith("postgresql"):
            with psycopg.connect(self.postgresql.url, autocommit=True) as admin:
                admin.execute(f"create database {url.rpartition('/')[2]}")

    def trial(self, set_up, view, probe, tuning=()):
        number, scaled = next(self._numbers), probe == "long_delay"
        redis = f"{self.redis.url.removesuffix('/0')}/{number}"
        broker = {
            "redis": redis,
            "sqs": self.sqs.url,
            "postgresql": f"{self.postgresql.url}{number}",
            "amqp": (self.hasty if scaled else self.rabbitmq).url,
            "sqlite": "sqlite",
        }[set_up.broker]
        if view == "URL":
            location = f"sqlite:///{self.folder}/{number}.db" if broker == "sqlite" else broker
            spec = {"url": f"{set_up.host}+{location}", "host": set_up.host, "broker": broker}
            return Trial(probe, spec | dict(tuning), "subjects:FromAURL")
        spec = {
            "host": set_up.host,
            "broker": broker,
            "own_queues": set_up.broker in ("amqp", "sqs"),
            "own_store": set_up.needs_store,
            "redis": redis,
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
            for name in ("unijob", "Celery", "kombu", "RQ", "Dramatiq", "Huey", "Django", "django-tasks-db", "Flower")
        }
        with open_url(f"celery+{self.rabbitmq.url}", None).pool.acquire() as connection:
            rabbitmq = ".".join(map(str, connection.server_version))
        with psycopg.connect(self.postgresql.url) as connection:
            postgresql = connection.info.parameter_status("server_version").split()[0]
        servers = {"redis-py": version("redis"), "Redis": self.redis.client().info()["redis_version"]}
        servers |= {"RabbitMQ": rabbitmq, "PostgreSQL": postgresql, "moto, in place of SQS": version("moto")}
        return found | servers | {"SQLite": sqlite3.sqlite_version, "Python": platform.python_version()}


def plan(lab):
    """Each row's heading, its trials by probe, and its trials of settings."""
    hosts = [each.host for each in [*SET_UPS, DJANGO]]
    for set_up in sorted([*SET_UPS, *ONLY_HOSTS], key=lambda each: hosts.index(each.host)):
        for view in ("alone", "attached", "URL")[: 3 if set_up in SET_UPS else 2]:
            mends = {} if view == "URL" else set_up.mends | getattr(set_up, f"{view}_mends")
            if view != "alone" and (set_up.broker == "amqp" or set_up is DJANGO):
                mends |= OWN_STORE
            stock = {probe: lab.trials(set_up, view, probe) for probe in PROBES}
            mended = {probe: (name, lab.trials(set_up, view, probe, tuning)) for probe, (name, tuning) in mends.items()}
            yield (set_up.title, view, None), stock, mended
            for pool, tuning in set_up.pools.items() if view != "URL" else ():
                probes = ["timeout"] if set_up.broker == "sqs" else POOL_PROBES  # moto cannot serve many more workers
                yield (set_up.title, view, pool), {p: lab.trials(set_up, view, p, tuning) for p in probes}, {}
    for title, url in LOCAL.items():
        stock = {probe: [Trial(probe, {"url": url}) for _ in range(repeats(probe))] for probe in PROBES}
        yield (title, "URL", None), stock, {}


def repeats(probe):
    return 3 if probe in RACING else 1


def worst(trials):
    if len(trials) == 1:  # only the probes that can race have a severity
        return trials[0].result
    return max(trials, key=lambda trial: severity(trial.probe, trial.result)).result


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
        groups = [group for _, stock, mended in chosen for group in [*stock.values(), *(t for _, t in mended.values())]]
        trials = [trial for group in groups for trial in group]
        for trial in trials:
            lab.prepare(trial)
        trials.sort(key=lambda trial: list(PROBES).index(trial.probe))  # the slow ones first
        with progress("Measuring", len(trials)) as advance:
            run_all(trials, lanes=20, on_done=advance)
    for heading, stock, mended in chosen:
        row = rows.setdefault(heading, dict(zip(("set_up", "view", "pool"), heading, strict=True)))
        if "timeout" in stock:
            row["supplied"] = stock["timeout"][0].supplied
        if heading[1] == "attached" and any(each.needs_store and each.title == heading[0] for each in ONLY_HOSTS):
            row["needs"] = "`store=`"
        row.setdefault("results", {}).update({probe: worst(group) for probe, group in stock.items()})
        row["mended"] = only(PROBES.keys() - probes, row.get("mended", {})) | {
            probe: {"setting": name, "result": worst(group)} for probe, (name, group) in mended.items()
        }
    data = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": MACHINE,
        "versions": versions,
        "oldest": dict(
            re.findall(r"(.+)==(.+)", (ROOT / ".ci/oldest.txt").read_text().replace("redis==", "redis-py=="))
        ),
        "rows": [rows[heading] for heading, _, _ in planned if heading in rows],
    }
    # A refusal names the private server that it came from, which means nothing later.
    RESULTS.write_text(re.sub(r"\w+\+\w+://[^\s\"]*(?= cannot)", "its broker", json.dumps(data, indent=1)) + "\n")


def render():
    data = tables.shipped()
    for page in pages.PAGES:
        page.write_text(pages.rendered(data, page))


if __name__ == "__main__":
    if sys.argv[1:] != ["--render"]:
        if not (Redis.program and RabbitMQ.program):
            sys.exit("The matrix needs the programs redis-server and rabbitmq-server.")
        if sys.version_info < (3, 12):
            sys.exit("The matrix needs Python 3.12 or later, for django.tasks.")
        measure(sys.argv[1:])
    render()
