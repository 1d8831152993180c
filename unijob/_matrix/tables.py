"""The matrix as tables, and as the text of compat_matrix.md."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from unijob._matrix import cells, speed
from unijob._matrix.actions import STALL, STALLS, TICK, WORK
from unijob._matrix.cells import Reading, Row
from unijob._matrix.probes import BACKLOG, DELAYS, LIMIT, LIMITED, LONG_DELAY, TICKS, WINDOW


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
        "Times include the start of the new worker. SIGTERM to all of a stock Dramatiq worker is a race between its "
        "processes, so that cell differs from run to run.",
        dict(
            zip(
                ["SIGTERM to the worker", "SIGTERM to all its processes", "kill -9 the job's process", "kill -9 all"],
                cells.INTERRUPTED,
                strict=True,
            )
        ),
    ),
    Table(
        "Limits and schedules",
        f"One job holds a limit of one while {LIMITED} more meet it on two other workers, and is then killed with its "
        f"worker. A schedule ticks every {TICK} s, {TICKS} times, on two workers; stock ones each have a "
        "`unijob scheduler` beside them. The store is the backend's own unless the cell names `store=`.",
        {
            "A limit holds": cells.LIMITS,
            "A killed worker's slot is free after": cells.SLOT,
            "Each tick once": cells.SCHEDULES,
        },
    ),
]


def shipped() -> dict[str, Any]:
    results, chaos, measured = (
        json.loads(files("unijob._matrix").joinpath(f"{n}.json").read_text()) for n in ("results", "chaos", "speed")
    )
    return {**results, "chaos": chaos, "speed": measured}


def drawn(data: dict[str, Any]) -> Iterator[tuple[str, list[list[str]], str]]:
    """Each table that has rows: its title, its cells under their headings, and its method."""
    for table in TABLES:
        if lines := list(table.lines(data["rows"])):
            yield table.title, [table.headings, *lines], table.method
    if chaos := data.get("chaos"):
        columns = {"Lost": "lost", "Stranded": "stranded", "Duplicated": "duplicated", "Runs cut off": "cut_off"}
        lines = [
            [row["set_up"], row["view"], *(str(row[key]) for key in columns.values()), _recovery(row["recovery"])]
            for row in chaos["rows"]
        ]
        yield "Chaos", [["Set-up", "View", *columns, "Slowest recovery"], *lines], _CHAOS.format(**chaos)
    if data.get("speed"):
        yield "Throughput", speed.grid(data["speed"]), _THROUGHPUT


def _recovery(seconds: float | None) -> str:
    return "None came back" if seconds is None else f"{seconds:.0f} s"


_THROUGHPUT = (
    "Jobs a second, to two digits, from one producer and on a worker that runs one job at a time. Alone, bulk is a "
    "loop. docs/performance.md has the ratios, their spread and the method."
)
_CHAOS = (
    "{jobs:,} jobs, a fifth of them delayed and a fifth retried, on two workers, under {kills} kill -9s (of a job's "
    "process, a worker's main process, or all of a worker) and {restarts} broker restarts, clean and by kill -9 in "
    "turn; SQLite has none. For {fault_length:g} s each, Redis is also full and then read-only, RabbitMQ has a memory "
    "alarm, the SQLite file is locked, and a worker is paused. "
    "From a URL, producers that enqueue inside transactions are killed too; their committed jobs count with the "
    "others, and the run fails if one that rolled back has run. So do about a hundred nested flows, each of which "
    "has finished when its last job gets the right value. "
    "Dead workers are replaced at once, and RQ alone runs its scheduler. "
    "{window:g} s after the last "
    "job ran, a job that has not finished is Stranded if the broker still has it, waiting or failed, and otherwise "
    "Lost; a copy on the broker can hide a lost job, so Lost is the least. "
    "Recovery is the time from the start of a run that was cut off to the next one, with any outage between. "
    "Celery on Redis, RQ and Huey, alone or attached, pop a job before it is recorded, and a fault just then loses it; "
    "from a URL that is one step. Attached, a killed worker's jobs come back when its backend's settings say, which "
    "can be long after this run has ended. "
    "Seed {seed}, on {date}."
)


def markdown_table(grid: list[list[str]]) -> str:
    headings, *lines = grid
    return "".join(f"| {' | '.join(line)} |\n" for line in [headings, ["---"] * len(headings), *lines])


def first_table(data: dict[str, Any]) -> str:
    """For the README: without the other pools, and with one row for all that a URL gives."""
    headings, *lines = next(drawn(data))[1]
    plain = [[cell.replace(" (unijob)", "") for cell in line] for line in lines]
    from_a_url = dict.fromkeys(("Any of the seven", *line[1:]) for line in plain if line[1] == "URL" and "," in line[0])
    kept = [*map(list, from_a_url), *(line for line in plain if line[1] in ("alone", "attached"))]
    return markdown_table([[cell for place, cell in enumerate(line) if place != 2] for line in [headings, *kept]])


def markdown(data: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
    sections = "\n".join(f"## {title}\n\n{markdown_table(grid)}\n{method}\n" for title, grid, method in drawn(data))
    page = files("unijob._matrix").joinpath("page.md").read_text()
    return page.format(tables=sections, versions=versions, date=data["date"], machine=data["machine"])
