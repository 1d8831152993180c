"""The matrix in short: for each ability a word or two, the setting that it takes, and what the word leaves out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from unijob._matrix import cells
from unijob._matrix.cells import Measurements, Reading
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
class Ability:
    """How far one set-up has one ability."""

    word: str
    setting: str | None = None
    """What it takes to get that word."""
    catches: list[str] = field(default_factory=list)

    @property
    def gives(self) -> bool:
        return self.word not in _LACKING

    @property
    def notes(self) -> list[str]:
        if self.setting:
            return [f"It needs {self.setting}.", *self.catches]
        return self.catches


@dataclass
class SetUpSummary:
    """One view of one set-up, with its answer in each column."""

    row: Measurements
    answers: dict[str, Ability]

    def settings(self, columns: list[str]) -> list[str]:
        needed = [self.row.get("needs"), *(self.answers[column].setting for column in columns)]
        return list(dict.fromkeys(filter(None, needed)))


def lines(data: dict[str, Any]) -> list[SetUpSummary]:
    """Give a line for each view of each set-up that has a broker. Its other pools count as settings."""
    rows = [row for row in data["rows"] if "," in row["set_up"]]  # as in "Celery, Redis"

    def line(row: Measurements) -> SetUpSummary:
        pools = [
            each for each in rows if each["pool"] and (each["set_up"], each["view"]) == (row["set_up"], row["view"])
        ]
        return SetUpSummary(row, {column: _answer(row, pools, reading) for column, reading in COLUMNS.items()})

    return [line(row) for row in rows if not row["pool"]]


def _word(result: Result, reading: Reading) -> str:
    """A delay that is a little early is a delay, with a catch."""
    word = cells.words(result, reading[1])
    return "Yes" if word == "No: early" else word.partition(":")[0]


Ways = list[tuple[str | None, Result]]
"""A probe's results under each setting that was tried. The first has None, for the stock settings."""


def _ways(row: Measurements, pools: list[Measurements], probe: str) -> Ways:
    ways: Ways = [(None, row["results"][probe])]
    if mend := row["mended"].get(probe):
        ways.append((mend["setting"], mend["result"]))
    for pool in pools:
        if probe in pool["results"]:
            ways.append((f"the pool `{pool['pool']}`", pool["results"][probe]))
    return ways


def _answer(row: Measurements, pools: list[Measurements], reading: Reading) -> Ability:
    probe, _ = reading
    ways = _ways(row, pools, probe)
    working = [(setting, result) for setting, result in ways if _word(result, reading) not in _LACKING]
    setting, result = working[0] if working else ways[0]
    answer = Ability(_word(result, reading), setting)
    if reading is cells.QUEUES and (row["results"]["order"].get("applies") is False or "refused" in result):
        catch = "A Huey has one queue. Another queue is another Huey, with a consumer of its own."
        return Ability("No", catches=[catch])
    if reading is cells.PRIORITIES and not answer.gives and _word(row["results"]["order"], cells.ORDER) == "Strict":
        answer.word = "Queue"
    if probe in _CATCHES and (answer.gives or reading is cells.CANCEL):
        answer.catches = list(_CATCHES[probe](row, result, ways))
    return answer


def _at_best(row: Measurements, probe: str) -> Result:
    """Give the result under the setting that mends it, if one was tried."""
    result: Result = row["mended"].get(probe, {}).get("result") or row["results"][probe]
    return result


def _of_delays(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    if cells.words(result, cells.DELAYED[1]) == "No: early":
        yield "It can run up to a second early."
    long_delay = _at_best(row, "long_delay")
    if long_delay.get("workers_exited"):
        yield "A delay past RabbitMQ's `consumer_timeout` stops the worker."
    elif long_delay.get("runs", 1) > 1:
        yield "A job that is delayed past `visibility_timeout` runs several times."
    if cells.words(_at_best(row, "zones"), cells.ZONES[1]) == "Shifted":
        yield "A delay shifts by hours between workers in different time zones."


def _of_priorities(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    if result["levels"] < 10:
        ten = next((setting for setting, each in ways if each.get("levels") == 10), None)
        yield f"It has {result['levels']} levels" + (f", and ten with {ten}." if ten else ".")


def _of_timeouts(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    def stops(result: Result, stall: str) -> bool:
        return not cells.words(result, cells.stall(stall)).startswith("No")

    if not stops(result, "sleep"):
        better = next((setting for setting, each in ways if stops(each, "sleep")), None)
        yield "It does not stop a sleep or a blocking call" + (f", except in {better}." if better else ".")
    (_, stock), *others = ways
    ignoring = [str(setting).split()[-1] for setting, each in others if not stops(each, "cpu")]
    if result is stock and ignoring:
        yield f"The pools {' and '.join(ignoring)} ignore it."
    if not stops(result, "catches Exception"):
        yield "`except Exception` swallows it."


def _of_retries(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    mend = row["mended"].get("poison")
    if row["results"]["poison"].get("loops"):
        yield "A job that kills its process comes back without end."
    elif mend and mend["result"].get("loops"):
        yield "A killed job is lost. With late acks it is not, but one that kills its process comes back without end."
    elif cells.words(row["results"]["kill_worker"], cells.INTERRUPTED[-1][1]) == "Lost":
        yield "A killed job is lost."


def _of_cancels(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    if result.get("waiting") and not result["unattended"]:
        yield "A cancel is lost while no worker is up."


def _of_monitors(row: Measurements, result: Result, ways: Ways) -> Iterator[str]:
    if failing := [name for name, works in result["shown"].items() if not works]:
        yield f"No job shows in {' or '.join(failing)}."


_CATCHES: dict[str, Callable[[Measurements, Result, Ways], Iterator[str]]] = {
    "delay": _of_delays,
    "priority": _of_priorities,
    "timeout": _of_timeouts,
    "retries": _of_retries,
    "cancel": _of_cancels,
    "monitors": _of_monitors,
}
