"""Measures every set-up on private servers, and rewrites the results and the pages that show them.

With set-ups, --view or --probe, it measures only those, and keeps the other results.
"""

import argparse
import itertools
import json
import os
import platform
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path

import psycopg

import forking
import pages
import set_ups
from set_ups import DJANGO, LOCAL, ONLY_HOSTS, OTHERS, POOL_PROBES, RACING, SET_UPS, SetUp
from support.servers import SQS, HastyRabbitMQ, PostgreSQL, RabbitMQ, Redis
from unijob._cli.common import progress
from unijob._config.adapters import open_url
from unijob._matrix import summary, tables
from unijob._matrix.cells import severity
from unijob._matrix.probes import PROBES
from unijob._matrix.runner import Trial, run_all
from unijob._matrix.together import CHECKS, TOGETHER

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "unijob/_matrix/results.json"
MACHINE = f"{platform.system()} ({platform.machine()}, {os.cpu_count()} cores)"
LANES = 60
"""How many trials may be under way at once. Most of them wait, and each takes about 200 MB."""


class RoomyRedis(Redis):
    extra = ("--databases", "5000")


class RoomyPostgreSQL(PostgreSQL):
    def __init__(self, folder):
        super().__init__(folder)
        with (self.folder / "data/postgresql.conf").open("a") as file:
            file.write("max_connections = 500\n")


@dataclass
class PlannedRow:
    """One view of a set-up in one pool, and what there is to measure of it."""

    set_up: SetUp
    view: str
    probes: list
    mends: dict = field(default_factory=dict)
    pool: str | None = None

    @property
    def heading(self):
        return self.set_up.title, self.view, self.pool

    @property
    def tuning(self):
        return self.set_up.pools.get(self.pool, {})

    def facts(self):
        """Give the part of its row that is not measured."""
        set_up = self.set_up
        facts = {"set_up": set_up.title, "view": self.view, "pool": self.pool, "brokers": []}
        if set_up.title in LOCAL:
            return facts
        command, at_once = set_ups.UNIJOB_COMMAND if self.view == "URL" else set_ups.COMMANDS[set_up.host]
        facts["brokers"] = [set_up.broker.replace("amqp", "rabbitmq"), *set_up.also_on]
        facts["command"] = " ".join([command, *self.tuning.get("flags", [])])
        facts["at_once"] = at_once
        if set_up.needs_store and self.view == "attached":
            facts["needs"] = "`store=`"
        if set_up.pops_first and self.view != "URL":
            facts["pops_first"] = True
        return facts


def plan():
    """Yield every row of the matrix, in its order."""
    hosts = list(set_ups.COMMANDS)
    for set_up in sorted([*SET_UPS, *ONLY_HOSTS, *OTHERS], key=lambda each: hosts.index(each.host)):
        for view in set_up.views:
            mends, probes = mends_of(set_up, view), list(PROBES)
            if view == "alone":  # limits and schedules are measured only through unijob
                probes = [probe for probe in probes if probe not in ("limit", "schedule", *set_up.unprobed)]
            yield PlannedRow(set_up, view, probes, mends)
            if view == "URL":
                continue
            for pool in set_up.pools:
                # moto cannot serve many more workers.
                probes = summary.BY_POOL if set_up.broker == "sqs" else POOL_PROBES
                yield PlannedRow(set_up, view, list(probes), only(summary.BY_POOL, mends), pool)
    for title in LOCAL:
        yield PlannedRow(SetUp(title, "", ""), "URL", list(PROBES))


def mends_of(set_up, view):
    mends = {}
    if view != "URL":
        mends = set_up.mends | (set_up.alone_mends if view == "alone" else set_up.attached_mends)
    if view != "alone" and (set_up.broker == "amqp" or set_up is DJANGO):
        mends |= set_ups.OWN_STORE
    if view == "attached" and (set_up.host, set_up.broker) == ("dramatiq", "amqp"):
        mends["poison"] = set_ups.STORE
    return mends


def only(probes, by_probe):
    return {probe: each for probe, each in by_probe.items() if probe in probes}


def combined(*tunings):
    """Give one tuning that has the settings and the flags of all these."""
    whole = {}
    for tuning in tunings:
        for name, value in tuning.items():
            if isinstance(value, dict):
                whole[name] = whole.get(name, {}) | value
            elif isinstance(value, list):
                whole[name] = whole.get(name, []) + value
            else:
                whole[name] = value
    return whole


class Lab:
    """The private servers, each of which is started when a trial first needs it."""

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        self._servers = {}
        self._numbers = itertools.count(1)
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    def server(self, kind):
        if kind not in self._servers:
            if not kind.program:
                sys.exit(f"These set-ups need {kind.package}. Install it, or name the set-ups to measure.")
            self._servers[kind] = self._stack.enter_context(kind(self.folder / kind.__name__))
        return self._servers[kind]

    def _redis(self, number):
        return f"{self.server(RoomyRedis).url.removesuffix('/0')}/{number}"

    def _broker(self, name, number, *, scaled):
        if name == "redis":
            return self._redis(number)
        if name == "amqp":
            return self.server(HastyRabbitMQ if scaled else RabbitMQ).url
        if name == "sqs":
            return self.server(SQS).url
        if name == "postgresql":
            url = self.server(RoomyPostgreSQL).url
            with psycopg.connect(url, autocommit=True) as admin:
                admin.execute(f"create database postgres{number}")
            return f"{url}{number}"
        return "sqlite"

    def trial(self, row, probe, tuning):
        set_up, number, scaled = row.set_up, next(self._numbers), probe == "long_delay"
        if set_up.title in LOCAL:
            return Trial(probe, {"url": LOCAL[set_up.title]})
        broker = self._broker(set_up.broker, number, scaled=scaled)
        tuning = combined(row.tuning, tuning)
        if row.view == "URL":
            location = f"sqlite:///{self.folder}/{number}.db" if broker == "sqlite" else broker
            spec = {"url": f"{set_up.host}+{location}", "host": set_up.host, "broker": broker}
            return Trial(probe, spec | tuning, "subjects:FromAURL")

        spec = {
            "host": set_up.host,
            "broker": broker,
            "own_queues": set_up.broker in ("amqp", "sqs"),
            "own_store": set_up.needs_store,
            "short_redelivery": scaled,
        }
        if tuning.get("beside"):
            spec["redis"] = self._redis(number)
        if row.view == "attached":
            spec["attach"] = ["unijob._matrix.jobs"]
        trial = Trial(probe, spec | tuning, f"subjects:{row.view.capitalize()}")
        if (set_up.host, set_up.broker) == ("dramatiq", "amqp"):
            trial.spec["ticks_on"] = f"{trial.name}-default"
        if set_up.apart:
            trial.environment["PYTHONPATH"] = os.pathsep.join([installed_apart(set_up), os.environ["PYTHONPATH"]])
        return trial

    def versions(self, rows):
        """Give the versions of what these rows were measured with."""
        found = {"unijob": version("unijob")}
        for set_up in (row.set_up for row in rows):
            path = [installed_apart(set_up)] if set_up.apart else sys.path
            found |= {name: version(name, path) for name in set_ups.PACKAGES.get(set_up.host, [])}
        if RoomyRedis in self._servers:
            found["redis-py"] = version("redis")
            found["Redis"] = self.server(RoomyRedis).client().info()["redis_version"]
        if RabbitMQ in self._servers:
            with open_url(f"celery+{self.server(RabbitMQ).url}", None).pool.acquire() as connection:
                found["RabbitMQ"] = ".".join(map(str, connection.server_version))
        if RoomyPostgreSQL in self._servers:
            with psycopg.connect(self.server(RoomyPostgreSQL).url) as connection:
                found["PostgreSQL"] = connection.info.parameter_status("server_version").split()[0]
        if SQS in self._servers:
            found["moto, in place of SQS"] = version("moto")
        return found | {"SQLite": sqlite3.sqlite_version, "Python": platform.python_version()}


def version(name, path=sys.path):
    for distribution in distributions(name=name, path=path):
        return distribution.version
    sys.exit(f"{name} is not installed. `python3 run.py matrix` installs what the matrix needs.")


def installed_apart(set_up):
    """Give the folder, inside this environment, that holds the set-up's own packages."""
    folder = Path(sys.prefix, "apart", re.sub(r"\W+", "-", set_up.apart))
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--target", folder]
        subprocess.run([*install, set_up.apart], check=True)
    return str(folder)


@dataclass
class Question:
    """One result that is to be measured: a probe of a row, with the stock settings or with one that may mend it."""

    row: PlannedRow
    probe: str
    setting: str | None = None
    tuning: dict = field(default_factory=dict)
    trials: list = field(default_factory=list)

    @property
    def failure(self):
        for trial in self.trials:
            if trial.error or "silent" in trial.result:
                return trial.error or "A plain job did not run."
        return None

    def __str__(self):
        return ", ".join(filter(None, [*self.row.heading, self.probe, self.setting]))

    def record(self, row):
        worst = self.trials[0]
        if len(self.trials) > 1:  # only the probes that can race have a severity
            worst = max(self.trials, key=lambda trial: severity(self.probe, trial.result))
        if not self.setting:
            row["results"][self.probe] = worst.result
            if self.probe != TOGETHER:  # whose settings are not the stock ones
                row["supplied"] = worst.supplied
        else:
            row["mended"][self.probe] = {"setting": self.setting, "result": worst.result}

    def forget(self, row):
        row["mended" if self.setting else "results"].pop(self.probe, None)


def single_questions(chosen, probes):
    for probe in PROBES:  # the slow ones come first
        for row in chosen:
            if probe not in probes or probe not in row.probes:
                continue
            yield Question(row, probe)
            if probe in row.mends:
                yield Question(row, probe, *row.mends[probe])


def combination_questions(chosen, rows):
    """Ask of each worker command whether it gives, all at once, what the other probes found one at a time."""
    planned = {row.heading: row for row in chosen}
    for line in summary.lines({"rows": list(rows.values())}):
        for command in line.commands:
            row = planned.get(heading(command.row))
            if not row:
                continue
            mends = mends_of(row.set_up, row.view)
            given = {
                probe: command.answers[column]
                for column, (probe, _) in summary.COLUMNS.items()
                if probe in CHECKS and command.answers[column].gives
            }
            tunings = [mends[probe][1] for probe, answer in given.items() if answer.setting]
            yield Question(row, TOGETHER, None, combined(*tunings, {"abilities": [*given]}))


def heading(row):
    return row["set_up"], row["view"], row["pool"]


def answer(lab, questions, rows, repeats, title):
    """Record each question's result, and return those that have none. One that cannot run is tried once more."""
    for attempt in (title, f"{title} again"):
        if not questions:
            break
        for question in questions:
            count = repeats if question.probe in RACING else 1
            question.trials = [lab.trial(question.row, question.probe, question.tuning) for _ in range(count)]
        trials = [trial for question in questions for trial in question.trials]
        with progress(attempt, len(trials)) as advance:
            run_all(trials, lanes=LANES, on_done=advance, long_run=True, start=forking.start)
        for question in questions:
            if question.failure:
                question.forget(rows[question.row.heading])
            else:
                question.record(rows[question.row.heading])
        questions = [question for question in questions if question.failure]
    return questions


def as_planned(kept):
    """Give every row by its heading, with those of the kept results that the plan still asks for."""
    by_heading, rows = {heading(row): row for row in kept}, {}
    for planned in plan():
        old = by_heading.get(planned.heading, {})
        mended = {}
        for probe, (setting, tuning) in planned.mends.items():
            if old.get("mended", {}).get(probe, {}).get("setting") == setting:
                mended[probe] = old["mended"][probe]
                flags = tuning.get("shown_flags") or tuning.get("flags")
                if flags:
                    mended[probe]["flags"] = flags
        results = only([*planned.probes, TOGETHER], old.get("results", {}))
        rows[planned.heading] = planned.facts() | {"supplied": old.get("supplied", [])}
        rows[planned.heading] |= {"results": results, "mended": mended}
    return rows


def merged_versions(old, new):
    """Where a part of the matrix was measured again with another version, name both."""
    merged = dict(old)
    for name, number in new.items():
        numbers = old[name].split(" and ") if name in old else []
        merged[name] = " and ".join(dict.fromkeys([*numbers, number]))
    return merged


def save(rows, versions):
    oldest = (ROOT / ".ci/oldest.txt").read_text().replace("redis==", "redis-py==")
    data = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": MACHINE,
        "versions": versions,
        "oldest": dict(re.findall(r"(.+)==(.+)", oldest)),
        "rows": list(as_planned(rows.values()).values()),
    }
    # A refusal names the private server that it came from, which means nothing later.
    RESULTS.write_text(re.sub(r"\w+\+\w+://[^\s\"]*(?= cannot)", "its broker", json.dumps(data, indent=1)) + "\n")


def chosen_rows(names, views):
    chosen = [row for row in plan() if not views or row.view in views]
    if not names:
        return chosen
    for name in names:
        if not any(name.lower() in row.set_up.title.lower() for row in chosen):
            titles = "; ".join(dict.fromkeys(row.set_up.title for row in chosen))
            sys.exit(f"No set-up is named like {name!r}. These are: {titles}.")
    return [row for row in chosen if any(name.lower() in row.set_up.title.lower() for name in names)]


def measure(options):
    """Measure what the options name, and return the questions that got no result."""
    chosen = chosen_rows(options.set_ups, options.view)
    if sys.version_info < (3, 12) and any(row.set_up is DJANGO for row in chosen):
        sys.exit("django.tasks needs Python 3.12 or later. Use that, or name the set-ups to measure.")
    probes = options.probe or [*PROBES, TOGETHER]
    is_partial = bool(options.set_ups or options.view or options.probe)
    kept = tables.shipped() if is_partial else {"rows": [], "versions": {}}
    rows = as_planned(kept["rows"])

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        lab = Lab(Path(folder), stack)
        lab.versions(chosen)  # a package that is missing ends the run now, and not after it
        failed = answer(lab, list(single_questions(chosen, probes)), rows, options.repeats, "Measuring")
        save(rows, merged_versions(kept["versions"], lab.versions(chosen)))
        if TOGETHER in probes:
            failed += answer(lab, list(combination_questions(chosen, rows)), rows, 1, "Combining")
            save(rows, merged_versions(kept["versions"], lab.versions(chosen)))
    return failed


def render():
    data = tables.shipped()
    for page in pages.PAGES:
        page.write_text(pages.rendered(data, page))


def main():
    parser = argparse.ArgumentParser(prog="run.py matrix", description=__doc__)
    parser.add_argument("set_ups", nargs="*", metavar="SET-UP", help='a part of its title, as in arq or "huey, redis"')
    parser.add_argument("--view", nargs="+", choices=["alone", "attached", "URL"])
    parser.add_argument("--probe", nargs="+", choices=[*PROBES, TOGETHER], metavar="PROBE", help="%(choices)s")
    parser.add_argument(
        "--repeats", type=int, default=1, help="run each probe that can race this often; keep the worst"
    )
    parser.add_argument("--render", action="store_true", help="measure nothing, and only rewrite the pages")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    failed = [] if options.render else measure(options)
    render()
    for question in failed:
        print(f"Not measured: {question}\n{question.failure}\n", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
