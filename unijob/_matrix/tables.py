"""The matrix in full: each probe's answers as a table, with its method."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from unijob._matrix import cells
from unijob._matrix.actions import AT_ONCE, RATE, STALL, STALLS, TICK, WORK
from unijob._matrix.cells import Measurements, Reading
from unijob._matrix.probes import BACKLOG, DELAYS, LIMITED, LONG_DELAY, POISON_WINDOW, RATED, TICKS, TIME_LIMIT, WINDOW
from unijob._matrix.summary import BASIC, COLUMNS, FURTHER
from unijob._matrix.together import TOGETHER


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    columns: dict[str, Reading]

    @property
    def headings(self) -> list[str]:
        return ["Set-up", "View", *self.columns]

    def lines(self, rows: list[Measurements]) -> Iterator[list[str]]:
        """A row for another pool is measured by fewer probes, and is shown only where it changes an answer."""
        usual = ["-"] * len(self.columns)
        for row in rows:
            line = [cells.cell(row, each) if each[0] in row["results"] else "-" for each in self.columns.values()]
            if not row["pool"]:
                usual = line
            elif all(new == "-" or _gist(new) == _gist(old) for new, old in zip(line, usual, strict=True)):
                continue
            if set(line) - {"N/A", "-"}:
                yield [row["set_up"], _view(row), *line]


def _gist(cell: str) -> str:
    """Leave out what differs from run to run, or is said of settings."""
    return cell.partition(";")[0].partition(" after ")[0]


_STALL_HEADINGS = {"cpu": "CPU loop", "catches Exception": "Catches Exception"}
_STRIKES = ["SIGTERM to the worker", "SIGTERM to all its processes", "kill -9 the job's process", "kill -9 all"]

TABLES = [
    Table(
        "Capabilities",
        "Async means that the job runs outside the caller. Job, Queue and Global say what an option can be set for. "
        "Where a setting changes the answer, the cell names it. Refused means an error at the call. A bare No means "
        "that there was no error, and that the job did not get the option. Kills is read from the column "
        '"kill -9 all" under "Stops and kills". For an `async def` job, see also "Defaults".',
        BASIC,
    ),
    Table(
        "Cancels, rates, flows and monitors",
        "A cancel is tried on a job that waits with no worker up, on one that waits behind another, and on one that "
        f"runs. A rate of {RATE} a second is given {RATED} jobs on two workers. A flow is two jobs side by side, and a "
        f"third after both. Asyncio is how many of {AT_ONCE} `async def` jobs one process runs at once, in a worker "
        "that is told to run that many. A monitor is started, and asked for a job that has run or waits.",
        FURTHER,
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
        "to 3 s: Celery's `visibility_timeout`, Dramatiq's `heartbeat_timeout` and RabbitMQ's `consumer_timeout`. "
        "For the last column, a worker in New York is replaced while the job waits: by one in the same zone, and then "
        "by one in UTC.",
        {
            "Lateness": cells.LATENESS,
            "Delay past the redelivery timeout": cells.LONG_DELAY,
            "Across zones": cells.ZONES,
        },
    ),
    Table(
        "Timeouts",
        f"Whether a timeout of {TIME_LIMIT} s stops a job that would stall for {STALL:g} s. Celery alone is given "
        "a soft limit, and a hard one 2 s later.",
        {_STALL_HEADINGS.get(name, name.capitalize()): ("timeout", cells.stall(name)) for name in STALLS},
    ),
    Table(
        "Defaults",
        f"A failing job that has no options is watched for {WINDOW:g} s, and an `async def` is tried, also with a "
        "timeout while it awaits. "
        "For the time limit of a job that sets none, the backend's default is scaled down to 1 s. If that stops a job, "
        "the cell gives the default as it is installed.",
        {"A failing job": cells.FAILURE, "async def": cells.COROUTINE, "Time limit if unset": cells.DEFAULT_LIMIT},
    ),
    Table(
        "Stops and kills",
        f"A job that runs for {WORK:g} s starts on an idle worker, and is signalled a second later. When the worker "
        f"exits, another is started, and times include that start. After {WINDOW:g} s the broker is searched, and Lost "
        "means that it has no trace of the job. A time with * was not waited for, but is read from the installed "
        "settings: Celery's `visibility_timeout`, RQ's maintenance interval, arq's `job_timeout`, Taskiq's "
        "`idle_timeout`, after which it looks only when another message comes, and Dramatiq's `heartbeat_timeout` and "
        "`maintenance_chance`, by which it is a matter of chance. The job of the last column kills its own process "
        f"each time, and is watched for {POISON_WINDOW:g} s; Loops means that it has started more than six times.",
        {
            **dict(zip(_STRIKES, cells.INTERRUPTED, strict=True)),
            "A job that kills its process": cells.POISON,
        },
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
    """Load the results that come with the package."""
    return {**_load("results"), "chaos": _load("chaos"), "speed": _load("speed")}


def _load(name: str) -> Any:
    return json.loads(files("unijob._matrix").joinpath(f"{name}.json").read_text())


def drawn(data: dict[str, Any]) -> Iterator[tuple[str, list[list[str]], str]]:
    """Yield each table that has rows: its title, its cells under their headings, and its method."""
    for table in TABLES:
        if lines := list(table.lines(data["rows"])):
            yield table.title, [table.headings, *lines], table.method
    if lines := list(_combinations(data["rows"])):
        yield "Combinations", [["Set-up", "View", "Held together", "Did not hold"], *lines], _COMBINATIONS
    if chaos := data.get("chaos"):
        columns = {"Lost": "lost", "Stranded": "stranded", "Duplicated": "duplicated", "Runs cut off": "cut_off"}
        lines = [
            [row["set_up"], row["view"], *(str(row[key]) for key in columns.values()), _recovery(row["recovery"])]
            for row in chaos["rows"]
        ]
        yield "Chaos", [["Set-up", "View", *columns, "Slowest recovery"], *lines], _CHAOS.format(**chaos)


def _combinations(rows: list[Measurements]) -> Iterator[list[str]]:
    for row in rows:
        held = row["results"].get(TOGETHER, {}).get("held")
        if not held:
            continue
        tried = {column: held[probe] for column, (probe, _) in COLUMNS.items() if probe in held}
        holding = ", ".join(column for column in tried if tried[column])
        failing = ", ".join(column for column in tried if not tried[column])
        yield [row["set_up"], _view(row), holding or "None", failing or "None"]


def _view(row: Measurements) -> str:
    return ", ".join(filter(None, [row["view"], row["pool"]]))


def _recovery(seconds: float | None) -> str:
    return "None came back" if seconds is None else f"{seconds:.0f} s"


_COMBINATIONS = (
    "One worker is started with the command and all the settings that `unijob matrix --need` gives, and is tried for "
    "each column that the other probes found, in turn. Where it runs many `async def` jobs at once, the timeout and "
    "the cancel are tried on such a job too. Kills holds if the broker still has the job of the killed worker. "
    "Async and Monitors are not tried again. `--need` does not list a command for a column that did not hold."
)
_CHAOS = (
    "Two workers run {jobs:,} jobs, of which a fifth are delayed and a fifth are retried. With -t 8, each worker's "
    "process runs eight jobs at once. Dead workers are replaced at once, and RQ alone runs its scheduler. "
    "The run was of unijob {unijob}, on {date}, with the seed {seed}."
    "\n\n"
    "Meanwhile kill -9 strikes {kills} times: at a job's process, a worker's main process, or all of a worker. Each "
    "broker but SQLite is restarted {restarts} times, cleanly and by kill -9 in turn. For {fault_length:g} s each, "
    "Redis is also full and then read-only, RabbitMQ has a memory alarm, PostgreSQL is read-only, the SQLite file is "
    "locked, and a worker is paused."
    "\n\n"
    "From a URL, producers that enqueue inside transactions are killed too. Their committed jobs count with the "
    "others, and the run fails if one that rolled back has run. About a hundred nested flows also count, and each has "
    "finished when its last job gets the right value."
    "\n\n"
    "The jobs are counted {window:g} s after the last one ran. One that has not finished is Stranded if the broker "
    "still has it, waiting or failed, and otherwise Lost. A copy on the broker can hide a lost job, so at least that "
    "many were lost. Recovery is the time from the start of a run that was cut off to the next one, with any outage "
    "between."
    "\n\n"
    "Celery on Redis, RQ and Huey, alone or attached, pop a job before it is recorded, and a fault just then loses it. "
    "From a URL, that is one step. Attached, a killed worker's jobs come back when its backend's settings say, which "
    "can be long after this run has ended."
)


def markdown_table(grid: list[list[str]]) -> str:
    headings, *lines = grid
    return "".join(f"| {' | '.join(line)} |\n" for line in [headings, ["---"] * len(headings), *lines])
