"""What features cost when they meet, or at ten times the size: `python benchmarks/costs.py MODULE [--quick]`.

Each module in `MODULES` has a function `costs(bench)` that yields `Cost`s. It runs in a process of its own, so it may
configure unijob as it likes.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

from support.servers import RabbitMQ, Redis

OF_FEATURES = ["waiting", "ending", "counting", "outbox"]
MODULES = ["many_queues", *OF_FEATURES]


@dataclass
class Cost:
    """One row of the table, which shows both figures and the second over the first."""

    case: str
    """What is measured, such as "One cancel, on Redis"."""
    unit: str
    """Of both figures, such as "µs of Redis"."""
    base: tuple[str, float]
    """The usual case and its figure, such as ("beside 10,000 parked jobs", 41.0)."""
    other: tuple[str, float]
    """The case that is compared with it."""


class Bench:
    """A scratch folder, and private servers that start at their first use."""

    def __init__(self, folder, stack, quick):
        self.folder = folder
        self.quick = quick
        self._stack = stack

    def size(self, count):
        """A quick run takes a tenth of each size. It shows that a case works, and its figures are not kept."""
        return max(count // 10, 1) if self.quick else count

    @cached_property
    def redis(self):
        return self._stack.enter_context(Redis(self.folder / "redis"))

    @cached_property
    def rabbitmq(self):
        return self._stack.enter_context(RabbitMQ(self.folder / "rabbitmq"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", choices=MODULES)
    parser.add_argument("--quick", action="store_true", help="take a tenth of each size")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for cost in import_module(given.module).costs(Bench(Path(folder), stack, given.quick)):
            print(json.dumps(asdict(cost), ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
