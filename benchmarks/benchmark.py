"""Measures unijob from a URL beside each backend used directly, on private servers.

With no flag, it measures throughput, from a URL and attached. Each flag names other sections to measure instead, and
they can be combined. A run rewrites the shipped results, docs/performance.md and the matrix. With set-ups named, it
only prints.
"""

import argparse
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psutil

import bridged
import ceilings
import costs
import outbox
import postgresql
import regenerate
import report
from pools import POOLS
from set_ups import SET_UPS
from support.servers import RabbitMQ, Redis
from unijob._cli.common import progress
from unijob._config.adapters import open_url

HERE = Path(__file__).resolve().parent
RESULTS = HERE.parent / "unijob/_matrix/speed.json"
IMPORTS = {"unijob": "unijob", "Celery": "celery.app", "RQ": "rq", "Dramatiq": "dramatiq", "Huey": "huey"}


class Lab:
    def __init__(self, folder, stack):
        self.folder = folder
        self.redis = stack.enter_context(Redis(folder / "redis"))
        self.rabbitmq = stack.enter_context(RabbitMQ(folder / "rabbitmq"))
        self._names = (f"bench{n}" for n in itertools.count())

    def spec(self, set_up, side):
        name = next(self._names)
        urls = {"redis": self.redis.url, "amqp": self.rabbitmq.url, "sqlite": f"sqlite:///{self.folder}/{name}.db"}
        journal = str(self.folder / f"{name}.txt")
        return {"backend": set_up.host, "broker": urls[set_up.broker], "name": name, "side": side, "journal": journal}

    def trial(self, set_up, side, what, **more):
        spec = self.spec(set_up, side) | more
        figures = run_trial(what, spec)
        self.redis.client().flushall()
        if set_up.broker == "amqp":
            adapter = open_url(f"{set_up.host}+{spec['broker']}", spec["name"])
            adapter.destroy()
            with adapter.pool.acquire() as connection:
                connection.channel.queue_delete(spec["name"])
        return figures

    def migration(self, old, new, count):
        """Seconds and peak MiB of `unijob migrate`."""
        spec = self.spec(old, "ours")
        options = {"env": environment(spec), "cwd": HERE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([sys.executable, "-c", f"import ours; ours.send_all({count})"], check=True, **options)
        arguments = ["migrate", "-A", "ours", "--from", "default", "--to", f"{new.host}+{self.redis.url}"]
        began, process = time.perf_counter(), subprocess.Popen([sys.executable, "-m", "unijob", *arguments], **options)
        watched, peak = psutil.Process(process.pid), 0  # its own figure for that would start at this process's
        while process.poll() is None:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.02)
        took = time.perf_counter() - began
        assert process.returncode == 0
        assert open_url(arguments[-1], spec["name"]).counts(["default"])["default"].ready == count
        self.redis.client().flushall()
        return took, peak / 2**20

    def ceilings(self):
        measures = {
            "redis": lambda: ceilings.of_redis(self.redis),
            "amqp": lambda: ceilings.of_rabbitmq(self.rabbitmq),
            "holding one": lambda: ceilings.of_consuming(self.rabbitmq, 1),
            "holding two": lambda: ceilings.of_consuming(self.rabbitmq, 2),
            "sqlite": lambda: ceilings.of_sqlite(self.folder / "ceiling.db"),
        }
        return {broker: statistics.median(measure() for _ in range(5)) for broker, measure in measures.items()}


def run_trial(what, spec):
    return json.loads(
        subprocess.check_output([sys.executable, HERE / "trial.py", what], env=environment(spec), cwd=HERE)
    )


def features(lab):
    """Slow rates leave the machine idle, so several are measured at once."""
    rates = {f"{each.title}, {view}": {} for each in SET_UPS for view in ("URL", "attached")}
    both_views, from_a_url = [("URL", "ours"), ("attached", "attaching")], [("URL", "ours")]
    for rate, seconds, at_once, views in [
        ((1, 3), 15, 7, both_views),
        ((10, 1), 12, 5, both_views),
        ((100, 1), 6, 1, from_a_url),
    ]:
        specs = {
            f"{each.title}, {view}": lab.spec(each, side)
            | {"rate": rate, "seconds": seconds, "store": lab.redis.url if each.broker == "amqp" else None}
            for each in SET_UPS
            for view, side in views
        }
        with ThreadPoolExecutor(at_once) as threads:
            for title, figures in zip(specs, threads.map(partial(run_trial, "paced"), specs.values()), strict=True):
                rates[title][f"{rate[0]} in {rate[1]} s"] = figures
    lab.redis.client().flushall()
    chords = {
        side: [lab.trial(SET_UPS[0], side, "chord", members=count) for count in (1000, 10_000)]
        for side in ("ours", "direct")
    }
    return {"rates": rates, "chords": chords}


def environment(spec):
    return os.environ | {"BENCHMARK": json.dumps(spec)}


def import_times():
    def once(module):
        code = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
        return float(subprocess.check_output([sys.executable, "-c", code])) * 1000

    rounds = [{name: once(module) for name, module in IMPORTS.items()} for _ in range(15)]
    return {name: statistics.median(each[name] for each in rounds) for name in IMPORTS}


def fastest(lab, set_up, side, measure):
    pools = POOLS[measure]["unijob" if side in ("ours", "bridged") else set_up.host]
    if len(pools) == 1:
        return pools[0]
    return max(pools, key=lambda pool: lab.trial(set_up, side, "throughput", pool=pool)["drain"])


def throughput(lab, set_ups, rounds):
    """Three sides in each round: from a URL, attached, and the backend alone, with which both are compared."""
    from_a_url, attached = {}, {}
    with progress("Throughput", rounds * len(set_ups)) as advance:
        for set_up in set_ups:
            ours, stock = ({each: fastest(lab, set_up, side, each) for each in POOLS} for side in ("ours", "direct"))
            pools = {"ours": ours, "direct": stock, "attaching": stock}
            rows = {side: _empty_row(set_up, pools[side], stock) for side in ("ours", "attaching")}
            for number in range(rounds):
                order = list(pools) if number % 2 else reversed(pools)
                figures = {side: _send_and_drain(lab, set_up, side, pools[side]) for side in order}
                for side, row in rows.items():
                    singles = lab.trial(set_up, side, "singles")
                    row["ours"].append(figures[side] | {"single": singles[side]})
                    row["direct"].append(figures["direct"] | {"single": singles["direct"]})
                advance()
            from_a_url[set_up.title], attached[set_up.title] = rows["ours"], rows["attaching"]
    return {"rows": from_a_url, "attached": attached}


def bridges(lab, rounds, set_ups=SET_UPS):
    """Each host's own task, bridged and native, on the same broker. A host has no bulk call."""
    rows = {}
    for set_up in set_ups:
        if set_up.host not in bridged.HOSTS:
            continue
        pools = {side: {each: fastest(lab, set_up, side, each) for each in POOLS} for side in ("bridged", "direct")}
        row = rows[set_up.title] = _empty_row(set_up, pools["bridged"], pools["direct"])
        for number in range(rounds):
            order = list(pools) if number % 2 else reversed(pools)
            figures = {side: _send_and_drain(lab, set_up, side, pools[side]) for side in order}
            singles = lab.trial(set_up, "bridged", "singles")
            row["ours"].append(figures["bridged"] | {"single": singles["bridged"]})
            row["direct"].append(figures["direct"] | {"single": singles["direct"]})
    return {"bridged": rows}


def _empty_row(set_up, ours, stock):
    return {"broker": set_up.broker, "pools": {"ours": ours, "direct": stock}, "ours": [], "direct": []}


def _send_and_drain(lab, set_up, side, pools):
    one, sixteen = (lab.trial(set_up, side, "throughput", pool=pools[each]) for each in ("drain", "drain_16"))
    return one | {"drain_16": sixteen["drain"]}


def costs_of(module):
    printed = subprocess.check_output([sys.executable, HERE / "costs.py", module], cwd=HERE, text=True)
    return [json.loads(line) for line in printed.splitlines()]


def waiting(lab, rounds):
    dramatiq = next(each for each in SET_UPS if (each.host, each.broker) == ("dramatiq", "redis"))
    workers = {"direct": (dramatiq, "direct", "--processes 1 --threads 200")}
    workers |= {each.title: (each, "ours", "-t 200") for each in SET_UPS}
    found = {title: [] for title in workers}
    for _, (title, (set_up, side, pool)) in itertools.product(range(rounds), workers.items()):
        found[title].append(lab.trial(set_up, side, "waiting", pool=pool, waits=0.2))
    return found


def main_sections(lab, rounds):
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": f"{platform.system()} ({platform.machine()}, {os.cpu_count()} cores)",
        "python": platform.python_version(),
        **throughput(lab, SET_UPS, rounds),
        "ceilings": lab.ceilings(),
        "many_queues": costs_of("many_queues"),
    }


def workers(lab, rounds):
    return {
        "waiting": waiting(lab, rounds),
        "idle": {each.title: lab.trial(each, "ours", "idle") for each in SET_UPS},
        "imports": import_times(),
    }


def costs_of_features(lab):
    rows = [row for module in costs.OF_FEATURES for row in costs_of(module)]
    return {"costs": rows, "outbox": outbox.measure(lab.folder, lab.redis.url)}


def save(data):
    rounded = json.loads(json.dumps(data), parse_float=lambda text: round(float(text), 2))
    RESULTS.write_text(json.dumps(rounded, indent=1) + "\n")
    return rounded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SET-UP", help="such as huey+redis; only throughput is measured")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", action="store_true", help="jobs that wait, idle workers and importing")
    parser.add_argument("--bridge", action="store_true", help="the hosts' own tasks, bridged and native")
    parser.add_argument("--postgresql", action="store_true", help="the PostgreSQL URL, beside Procrastinate")
    parser.add_argument("--costs", action="store_true", help="the outbox, and features together and at size")
    parser.add_argument("--features", action="store_true", help="rates and flows")
    parser.add_argument("--scale", action="store_true", help="the growth with the size of a backlog")
    parser.add_argument("--render", action="store_true", help="only rewrite the pages")
    given = parser.parse_args()
    names = {f"{each.host}+{each.broker}": each for each in SET_UPS}
    if unknown := set(given.only) - set(names):
        parser.error(f"no set-up is named {', '.join(unknown)}; choose from {', '.join(names)}")
    sections = {
        "workers": partial(workers, rounds=given.rounds),
        "bridge": partial(bridges, rounds=given.rounds),
        "postgresql": lambda lab: {"postgresql": {"Procrastinate, PostgreSQL": postgresql.measure(given.rounds)}},
        "costs": costs_of_features,
        "features": features,
        "scale": lambda lab: {"scale": scale(lab)},
    }
    chosen = [measure for flag, measure in sections.items() if getattr(given, flag)]
    shipped = data = json.loads(RESULTS.read_text())
    if not given.render:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            lab = Lab(Path(folder), stack)
            if given.only:
                set_ups = [names[name] for name in given.only]
                if given.bridge:
                    print(report.bridged(bridges(lab, given.rounds, set_ups)))
                    return
                print(report.progress(shipped, throughput(lab, set_ups, given.rounds) | {"ceilings": lab.ceilings()}))
                return
            for measure in chosen or [partial(main_sections, rounds=given.rounds)]:
                data = save(data | measure(lab))  # at once, so that a later failure loses nothing
        if not chosen:
            print(report.progress(shipped, data), report.many_queues(data), sep="\n")
    report.rewrite(data)
    regenerate.render()


def moves(lab):
    on_redis = [each for each in SET_UPS if each.broker == "redis"]
    return {
        f"{old.title} to {new.title}": [lab.migration(old, new, count) for count in (10_000, 100_000)]
        for old, new in zip(on_redis, on_redis[1:] + on_redis[:1], strict=True)
    }


def scale(lab):
    rows = {each.title: lab.trial(each, "ours", "scale") for each in SET_UPS}
    return {"rows": rows, "moves": moves(lab)} | lab.trial(SET_UPS[-1], "ours", "million")


if __name__ == "__main__":
    main()
