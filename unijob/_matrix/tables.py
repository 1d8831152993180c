"""The matrix as tables, and as the text of compat_matrix.md."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from unijob._matrix import cells
from unijob._matrix.actions import STALL, STALLS, WORK
from unijob._matrix.cells import Reading, Row
from unijob._matrix.probes import BACKLOG, DELAYS, LIMIT, LONG_DELAY, WINDOW


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    columns: dict[str, Reading]

    @property
    def headings(self) -> list[str]:
        return ["Set-up", "View", *self.columns]

    def lines(self, rows: list[Row]) -> Iterator[list[str]]:
        """A row for another pool is measured by fewer probes, and is shown only where it changes an answer."""
        usual = ["-"] * len(self.columns)
        for row in rows:
            line = [
                cells.cell(row, reading) if reading[0] in row["results"] else usual[place]
                for place, reading in enumerate(self.columns.values())
            ]
            if not row["pool"]:
                usual = line
            elif list(map(_gist, line)) == list(map(_gist, usual)):
                continue
            if set(line) - {"N/A", "-"}:
                yield [row["set_up"], ", ".join(filter(None, [row["view"], row["pool"]])), *line]


def _gist(cell: str) -> str:
    """Without what differs from run to run, or is said of settings."""
    return cell.partition(";")[0].partition(" after ")[0]


TABLES = [
    Table(
        "Capabilities",
        "Async means that the job runs outside the caller. Job, Queue and Global say what an option can be set for. "
        "The backend provides an ability unless the cell says unijob; where a setting changes the answer, the cell "
        "names it. Refused means an error at the call, and a bare No that there was no error, and the job did "
        "not get it.",
        {
            "Async": cells.ASYNC,
            "Queues": cells.QUEUES,
            "Delayed": cells.DELAYED,
            "Priorities": cells.PRIORITIES,
            "Timeout": cells.TIMEOUT,
            "Retries": cells.RETRIES,
        },
    ),
    Table(
        "Order",
        f"While the worker is held by a job, {BACKLOG} jobs of the last priority are sent, and then one of each other "
        "priority; the cell gives the place at which the most urgent ran, and how many priorities were told "
        "apart. Queue order is that of a worker with two "
        "queues of 40 jobs: Strict empties the first one named, and Fair takes turns.",
        {"Urgent job behind a backlog": cells.POSITION, "Queue order": cells.ORDER},
    ),
    Table(
        "Delays",
        f"Lateness is that of {len(DELAYS)} jobs delayed by {min(DELAYS)} to {max(DELAYS)} s on an idle worker; a "
        f"minus is early. The long delay is {LONG_DELAY:g} s, with two workers and the redelivery timeout scaled down "
        "to 3 s: Celery's `visibility_timeout`, Dramatiq's `heartbeat_timeout` and RabbitMQ's `consumer_timeout`.",
        {"Lateness": cells.LATENESS, "Delay past the redelivery timeout": cells.LONG_DELAY},
    ),
    Table(
        "Timeouts",
        f"Whether a timeout of {LIMIT} s stops a job that would stall for {STALL:g} s. Celery alone is given a soft "
        "limit, and a hard one 2 s later.",
        {
            name.capitalize().replace("Cpu", "CPU loop").replace("exc", "Exc"): ("timeout", cells.stall(name))
            for name in STALLS
        },
    ),
    Table(
        "Defaults",
        f"What becomes of a failing job that has no options, within {WINDOW:g} s, and whether `async def` runs.",
        {"A failing job": cells.FAILURE, "async def": cells.COROUTINE},
    ),
    Table(
        "Stops and kills",
        f"What becomes of a job that runs for {WORK:g} s. When the worker exits, another is started. After "
        f"{WINDOW:g} s the broker is searched: Lost means that it has no trace of the job, and Not back that it has. "
        "Times include the start of the new worker.",
        dict(
            zip(
                ["SIGTERM to the worker", "SIGTERM to all its processes", "kill -9 the job's process", "kill -9 all"],
                cells.INTERRUPTED,
                strict=True,
            )
        ),
    ),
]


def shipped() -> dict[str, Any]:
    return dict(json.loads(files("unijob._matrix").joinpath("results.json").read_text()))


def markdown_table(table: Table, rows: list[Row]) -> str:
    lines = [table.headings, ["---"] * len(table.headings), *table.lines(rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown(data: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
    sections = "\n".join(
        f"## {table.title}\n\n{markdown_table(table, data['rows'])}\n{table.method}\n" for table in TABLES
    )
    page = files("unijob._matrix").joinpath("page.md").read_text()
    return page.format(tables=sections, versions=versions, date=data["date"], machine=data["machine"])
