"""The matrix in short: for each ability a word or two, the setting that it takes, and what the word leaves out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from unijob._matrix import cells
from unijob._matrix.cells import Reading, Row
from unijob._matrix.probes import Result

BASIC: dict[str, Reading] = {
    "Async": cells.ASYNC,
    "Queues": cells.QUEUES,
    "Delayed": cells.DELAYED,
    "Priorities": cells.PRIORITIES,
    "Timeout": cells.TIMEOUT,
    "Retries": cells.RETRIES,
}
FURTHER: dict[str, Reading] = {
    "Cancel": cells.CANCEL,
    "Rate": cells.RATES,
    "Flows": cells.FLOWS,
    "Asyncio": cells.ASYNCIO,
    "Monitors": cells.MONITORS,
}
COLUMNS = BASIC | FURTHER
BROKERS = {"redis": "Redis", "rabbitmq": "RabbitMQ", "sqlite": "SQLite", "postgresql": "PostgreSQL", "sqs": "SQS"}

_LACKING = ("No", "None", "N/A", "Queue", "Waiting only", "Per worker", "One")


@dataclass
class Answer:
    word: str
    setting: str | None = None
    """What it takes to get that word."""
    catches: list[str] = field(default_factory=list)

    @property
    def gives(self) -> bool:
        return self.word not in _LACKING

    @property
    def notes(self) -> list[str]:
        return [*([f"It needs {self.setting}."] if self.setting else []), *self.catches]


@dataclass
class Line:
    row: Row
    answers: dict[str, Answer]

    def settings(self, columns: list[str]) -> list[str]:
        needed = [self.row.get("needs"), *(self.answers[column].setting for column in columns)]
        return list(dict.fromkeys(filter(None, needed)))


def lines(data: dict[str, Any]) -> list[Line]:
    """One for each view of each set-up that has a broker. Its other pools count as settings."""
    rows = [row for row in data["rows"] if "," in row["set_up"]]

    def line(row: Row) -> Line:
        pools = [
            each for each in rows if each["pool"] and (each["set_up"], each["view"]) == (row["set_up"], row["view"])
        ]
        return Line(row, {column: _answer(row, pools, reading) for column, reading in COLUMNS.items()})

    return [line(row) for row in rows if not row["pool"]]


def _word(result: Result, reading: Reading) -> str:
    """A delay that is a little early is a delay, with a catch."""
    word = cells.words(result, reading[1])
    return "Yes" if word == "No: early" else word.partition(":")[0]


def _answer(row: Row, pools: list[Row], reading: Reading) -> Answer:
    probe, mend = reading[0], row["mended"].get(reading[0])
    ways: list[tuple[str | None, Result]] = [(None, row["results"][probe])]
    ways += [(mend["setting"], mend["result"])] if mend else []
    ways += [(f"the pool `{each['pool']}`", each["results"][probe]) for each in pools if probe in each["results"]]
    setting, result = next((way for way in ways if _word(way[1], reading) not in _LACKING), ways[0])
    answer = Answer(_word(result, reading), setting)
    if reading is cells.QUEUES and (row["results"]["order"].get("applies") is False or "refused" in result):
        return Answer(
            "No", catches=["A Huey has one queue. Another queue is another Huey, with a consumer of its own."]
        )
    if reading is cells.PRIORITIES and not answer.gives and _word(row["results"]["order"], cells.ORDER) == "Strict":
        answer.word = "Queue"
    if (answer.gives or reading is cells.CANCEL) and (catches := _CATCHES.get(probe)):
        answer.catches = list(catches(row, result, ways))
    return answer


Ways = list[tuple[str | None, Result]]


def _of_delays(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    if cells.words(result, cells.DELAYED[1]) == "No: early":
        yield "It can run up to a second early."
    long, zones = (
        row["mended"].get(probe, {}).get("result") or row["results"][probe] for probe in ("long_delay", "zones")
    )
    if long.get("workers_exited"):
        yield "A delay past RabbitMQ's `consumer_timeout` stops the worker."
    elif long.get("runs", 1) > 1:
        yield "A job that is delayed past `visibility_timeout` runs several times."
    if cells.words(zones, cells.ZONES[1]) == "Shifted":
        yield "A delay shifts by hours between workers in different time zones."


def _of_priorities(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    if result["levels"] < 10:
        ten = next((setting for setting, each in ways if each.get("levels") == 10), None)
        yield f"It has {result['levels']} levels" + (f", and ten with {ten}." if ten else ".")


def _of_timeouts(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    def stops(result: Result, stall: str) -> bool:
        return not cells.words(result, cells.stall(stall)).startswith("No")

    if not stops(result, "sleep"):
        better = next((setting for setting, each in ways if stops(each, "sleep")), None)
        yield "It does not stop a sleep or a blocking call" + (f", except in {better}." if better else ".")
    if result is ways[0][1] and (ignoring := [str(way[0]).split()[-1] for way in ways[1:] if not stops(way[1], "cpu")]):
        yield f"The pools {' and '.join(ignoring)} ignore it."
    if not stops(result, "catches Exception"):
        yield "`except Exception` swallows it."


def _of_retries(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    mend = row["mended"].get("poison")
    if row["results"]["poison"].get("loops"):
        yield "A job that kills its process comes back without end."
    elif mend and mend["result"].get("loops"):
        yield "A killed job is lost. With late acks it is not, but one that kills its process comes back without end."
    elif cells.words(row["results"]["kill_worker"], cells.INTERRUPTED[-1][1]) == "Lost":
        yield "A killed job is lost."


def _of_cancels(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    if result.get("waiting") and not result["unattended"]:
        yield "A cancel is lost while no worker is up."


def _of_monitors(row: Row, result: Result, ways: Ways) -> Iterator[str]:
    if failing := [name for name, works in result["shown"].items() if not works]:
        yield f"No job shows in {' or '.join(failing)}."


_CATCHES: dict[str, Callable[[Row, Result, Ways], Iterator[str]]] = {
    "delay": _of_delays,
    "priority": _of_priorities,
    "timeout": _of_timeouts,
    "retries": _of_retries,
    "cancel": _of_cancels,
    "monitors": _of_monitors,
}
