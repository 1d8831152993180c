"""Measures `procrastinate+postgresql://` beside Procrastinate used directly, on a private server."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from pools import POOLS
from support.servers import PostgreSQL

HERE = Path(__file__).resolve().parent
SIDES = {"ours": "unijob", "direct": "procrastinate"}


class Lab:
    def __init__(self, server, folder):
        self._server = server
        self._folder = folder
        self._names = (f"bench{n}" for n in itertools.count())

    def trial(self, side, what, pool=""):
        """Each has a new database, so that none inherits another's dead rows or statistics."""
        name = next(self._names)
        spec = {
            "backend": "procrastinate",
            "broker": f"{self._server.url.removesuffix('postgres')}{name}",
            "name": name,
            "side": side,
            "pool": pool,
            "journal": str(self._folder / f"{name}.txt"),
        }
        environment = os.environ | {"BENCHMARK": json.dumps(spec)}
        environment["PYTHONPATH"] = os.pathsep.join([str(HERE), environment.get("PYTHONPATH", "")])
        with psycopg.connect(self._server.url, autocommit=True) as db:
            db.execute(f"create database {name}")
            printed = subprocess.check_output([sys.executable, HERE / "trial.py", what], env=environment, cwd=HERE)
            db.execute(f"drop database {name} with (force)")
        return json.loads(printed)

    def fastest_pool(self, side, measure):
        pools = POOLS[measure][SIDES[side]]
        if len(pools) == 1:
            return pools[0]
        return max(pools, key=lambda pool: self.trial(side, "throughput", pool)["drain"])


def measure(rounds):
    """Give a row as `report.throughput` takes it."""
    with tempfile.TemporaryDirectory() as folder, PostgreSQL(folder) as server:
        lab = Lab(server, Path(folder))
        pools = {side: {each: lab.fastest_pool(side, each) for each in POOLS} for side in SIDES}
        row = {"pools": pools, "ours": [], "direct": []}
        for number in range(rounds):
            singles = lab.trial("ours", "singles")
            for side in sorted(SIDES, reverse=number % 2 == 1):
                one = lab.trial(side, "throughput", pools[side]["drain"])
                sixteen = lab.trial(side, "throughput", pools[side]["drain_16"])
                row[side].append(one | {"drain_16": sixteen["drain"], "single": singles[side]})
    return row
