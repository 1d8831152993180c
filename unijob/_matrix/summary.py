"""The matrix in short: for each ability a word or two, the setting that it takes, and what the word leaves out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unijob._matrix import cells
from unijob._matrix.cells import Measurements, Reading
from unijob._matrix.probes import Result
from unijob._matrix.together import CHECKS, TOGETHER

BASIC: dict[str, Reading] = {
    "Async": cells.ASYNC,
    "Queues": cells.QUEUES,
    "Delayed": cells.DELAYED,
    "Priorities": cells.PRIORITIES,
    "Timeout": cells.TIMEOUT,
    "Retries": cells.RETRIES,
    "Kills": cells.KILLS,
}
FURTHER: dict[str, Reading] = {
    "Cancel": cells.CANCEL,
    "Rate": cells.RATES,
    "Flows": cells.FLOWS,
    "Asyncio": cells.ASYNCIO,
    "Monitors": cells.MONITORS,
}
COLUMNS = BASIC | FURTHER
BROKERS = ("redis", "rabbitmq", "sqlite", "postgresql", "sqs")

BY_POOL = ("timeout", "kill_worker", "cancel", "asyncio")
"""These probes depend on the worker's pool, so a pool never takes their results from the stock one."""

UNMEASURED = "?"
_LACKING = (UNMEASURED, "No", "None", "N/A", "Queue", "Waiting only", "Per worker", "One")


@dataclass(frozen=True)
class Ability:
    """How far one worker command has one ability."""

    word: str
    setting: str | None = None
    """The setting that it takes to get that word."""
    flags: Sequence[str] = ()
    """What that setting adds to the worker's command."""
    catches: list[str] = field(default_factory=list)
    pool: str | None = None
    """The pool that it takes to get that word, where a table has one cell for all pools."""

    @property
    def gives(self) -> bool:
        return self.word not in _LACKING

    @property
    def needs(self) -> list[str]:
        needs = [self.setting] if self.setting else []
        if self.pool:
            needs.append(f"the pool `{self.pool}`")
        return needs

    @property
    def notes(self) -> list[str]:
        return [*(f"It needs {each}." for each in self.needs), *self.catches]


@dataclass
class WorkerCommand:
    """One view of one set-up in one pool, with its answer in each column."""

    row: Measurements
    answers: dict[str, Ability]

    def gives(self, columns: Sequence[str]) -> bool:
        """Whether it has each of these abilities, and none of them failed when they were tried together."""
        failed = {probe for probe, held in self._tried_together.items() if not held}
        return all(self.answers[column].gives and COLUMNS[column][0] not in failed for column in columns)

    def is_checked(self, columns: Sequence[str]) -> bool:
        """Whether the probe of combinations has tried these columns, or has no need to."""
        probes = {COLUMNS[column][0] for column in columns} & CHECKS.keys()
        return len(probes) < 2 or probes <= self._tried_together.keys()

    @property
    def _tried_together(self) -> dict[str, bool]:
        return dict(self.row["results"].get(TOGETHER, {}).get("held", {}))

    def line(self, columns: Sequence[str]) -> str:
        """Give the command that starts a worker with these abilities."""
        words = [self.row["command"], *(flag for column in columns for flag in self.answers[column].flags)]
        if "Asyncio" in columns:
            words.append(self.row["at_once"])
        return " ".join(filter(None, words))

    def settings(self, columns: Sequence[str]) -> list[str]:
        needed = [self.row.get("needs"), *(self.answers[column].setting for column in columns)]
        return list(dict.fromkeys(filter(None, needed)))


@dataclass
class SetUpSummary:
    """One view of one set-up: its worker in each pool, the stock one first, and its best answer in each column."""

    row: Measurements
    commands: list[WorkerCommand]
    answers: dict[str, Ability]

    def command_for(self, columns: Sequence[str]) -> WorkerCommand | None:
        """Choose a command that gives all of these columns: the first, unless another has a better timeout."""
        giving = [command for command in self.commands if command.gives(columns)]
        if "Timeout" in columns:
            giving.sort(key=lambda command: len(command.answers["Timeout"].catches))
        return giving[0] if giving else None


def lines(data: dict[str, Any]) -> list[SetUpSummary]:
    """Give a line for each view of each set-up that has a broker."""
    by_view: dict[tuple[str, str], list[Measurements]] = {}
    for row in data["rows"]:
        if row["brokers"]:
            by_view.setdefault((row["set_up"], row["view"]), []).append(row)

    summaries = []
    for stock, *pools in by_view.values():
        commands = [_command(stock), *(_command(_in_pool(stock, pool)) for pool in pools)]
        summaries.append(SetUpSummary(stock, commands, {column: _best(commands, column) for column in COLUMNS}))
    return summaries


def alike_as_one(summaries: Sequence[SetUpSummary], columns: Sequence[str]) -> list[SetUpSummary]:
    """Let the set-ups that give the commonest answers share one line."""
    answers = [[summary.answers[column] for column in columns] for summary in summaries]
    usual = max(answers, key=answers.count)
    unusual = [summary for summary, its in zip(summaries, answers, strict=True) if its != usual]
    example = summaries[answers.index(usual)]
    title = "Any other URL" if unusual else "Any URL"
    return [*unusual, replace(example, row=example.row | {"set_up": title})]


def footnoted(
    summaries: Sequence[SetUpSummary], columns: Sequence[str], notes: list[str], template: str
) -> list[list[str]]:
    """Give a table's rows. Each note is added to `notes`, and `template` puts its number after the cell's text."""

    def cell(text: str, its_notes: list[str]) -> str:
        if not its_notes:
            return text
        return template.format(text, ", ".join(map(str, numbered(its_notes, notes))))

    rows = []
    for summary in summaries:
        needs = [f"It needs {summary.row['needs']}."] if summary.row.get("needs") else []
        answers = [summary.answers[column] for column in columns]
        rows.append([cell(summary.row["set_up"], needs), *(cell(each.word, each.notes) for each in answers)])
    return rows


def numbered(wanted: Sequence[str], notes: list[str]) -> list[int]:
    """Give the numbers of these notes, after adding the new ones to `notes`."""
    for note in wanted:
        if note not in notes:
            notes.append(note)
    return sorted({notes.index(note) + 1 for note in wanted})


def _in_pool(stock: Measurements, pool: Measurements) -> Measurements:
    """Complete a pool's row with those results of the stock row that a pool cannot change."""
    row = stock | pool
    for part in ("results", "mended"):
        inherited = {probe: each for probe, each in stock[part].items() if probe not in (*BY_POOL, TOGETHER)}
        row[part] = inherited | pool[part]
    return row


def _command(row: Measurements) -> WorkerCommand:
    return WorkerCommand(row, {column: _answer(row, reading) for column, reading in COLUMNS.items()})


def _best(commands: list[WorkerCommand], column: str) -> Ability:
    """Give the answer of the first command that has the ability, or else that of the stock one."""
    stock, *others = commands
    chosen = next((command for command in commands if command.answers[column].gives), stock)
    answer = replace(chosen.answers[column], pool=chosen.row["pool"])
    if column != "Timeout" or chosen is not stock or not answer.gives:
        return answer

    timeouts = {f"`{command.row['pool']}`": command.answers[column] for command in others}
    ignoring = [pool for pool, timeout in timeouts.items() if timeout.word == "No"]
    better = [pool for pool, timeout in timeouts.items() if timeout.gives and _NO_SLEEP not in timeout.catches]
    catches = list(answer.catches)
    if better and _NO_SLEEP in catches:
        catches[catches.index(_NO_SLEEP)] = f"{_NO_SLEEP.removesuffix('.')}, except in the pool {better[0]}."
    if ignoring:
        catches.append(f"The pools {' and '.join(ignoring)} ignore it.")
    return replace(answer, catches=catches)


def _word(result: Result | None, reading: Reading) -> str:
    if result is None:
        return UNMEASURED
    word = cells.words(result, reading[1])
    if word == "No: early":  # a delay that is a little early is a delay, with a catch
        return "Yes"
    return word.partition(":")[0]


def _answer(row: Measurements, reading: Reading) -> Ability:
    probe, _ = reading
    result, mend = row["results"].get(probe), row["mended"].get(probe)
    if result is None:
        return Ability(UNMEASURED)
    answer = Ability(_word(result, reading))
    if not answer.gives and mend and _word(mend["result"], reading) not in _LACKING:
        result = mend["result"]
        answer = Ability(_word(result, reading), mend["setting"], mend.get("flags", ()))

    if reading is cells.QUEUES and row["set_up"].startswith("Huey") and row["view"] != "URL":
        return Ability("No", catches=["A Huey has one queue. Another queue is another Huey, with its own consumer."])
    if not answer.gives:
        if reading is cells.PRIORITIES and _word(row["results"].get("order"), cells.ORDER) == "Strict":
            return Ability("Queue")
        if reading is cells.TIMEOUT and row["results"].get("coroutine", {}).get("timeout_stops"):
            return Ability("Job", catches=["It stops only an `async def` job, and only at an `await`."])
    # Where a cancel or a kill falls short, a note says how far it goes.
    if probe in _CATCHES and (answer.gives or reading in (cells.CANCEL, cells.KILLS)):
        return replace(answer, catches=list(_CATCHES[probe](row, result)))
    return answer


def _at_best(row: Measurements, probe: str) -> Result:
    """Give the result under the setting that mends it, if one was tried. It is empty if the probe has not run."""
    result: Result = row["mended"].get(probe, {}).get("result") or row["results"].get(probe, {})
    return result


def _of_delays(row: Measurements, result: Result) -> Iterator[str]:
    if cells.words(result, cells.DELAYED[1]) == "No: early":
        yield "It can run up to a second early."
    long_delay = _at_best(row, "long_delay")
    if long_delay.get("workers_exited"):
        yield "A delay past RabbitMQ's `consumer_timeout` stops the worker."
    elif long_delay.get("runs", 1) > 1:
        yield "A job that is delayed past `visibility_timeout` runs several times."
    if _word(_at_best(row, "zones") or None, cells.ZONES) == "Shifted":
        yield "A delay shifts by hours between workers in different time zones."


def _of_priorities(row: Measurements, result: Result) -> Iterator[str]:
    if result["levels"] == 10:
        return
    if _at_best(row, "priority").get("levels") == 10:
        yield f"It has {result['levels']} levels, and ten with {row['mended']['priority']['setting']}."
    else:
        yield f"It has {result['levels']} levels."


_NO_SLEEP = "It does not stop a sleep or a blocking call."


def _of_timeouts(row: Measurements, result: Result) -> Iterator[str]:
    if cells.stall("sleep")(result) == "No":
        yield _NO_SLEEP
    if cells.stall("catches Exception")(result) == "No":
        yield "`except Exception` swallows it."


def _of_kills(row: Measurements, result: Result) -> Iterator[str]:
    timer = result.get("timer") or {}
    if _word(result, cells.KILLS) != "Yes":
        if result.get("remains") == "failed" or timer.get("then") == "Failed":
            yield "A killed job is kept as failed, and does not run again."
        elif result.get("remains") == "waiting":
            yield "A killed job stays marked as running."
        return

    if not result["finishes"] and result["back_after"] is None:
        yield f"The job comes back after about {timer['seconds'] / 60:.0f} min, as `{timer['setting']}` says."
    has_a_setting = result is not row["results"]["kill_worker"]
    poison = _at_best(row, "poison") if has_a_setting else row["results"].get("poison", {})
    if poison.get("loops"):
        if _at_best(row, "poison").get("loops"):
            yield "A job that kills its process comes back without end."
        else:
            yield f"Without {row['mended']['poison']['setting']}, a job that kills its process comes back without end."
    if row.get("pops_first"):
        yield "A kill in the instant between taking a job and recording it can still lose it."


def _of_cancels(row: Measurements, result: Result) -> Iterator[str]:
    if result.get("waiting") and not result["unattended"]:
        yield "A cancel is lost while no worker is up."


def _of_monitors(row: Measurements, result: Result) -> Iterator[str]:
    failing = [name for name, works in result["shown"].items() if not works]
    if failing:
        yield f"No job shows in {' or '.join(failing)}."


_CATCHES: dict[str, Callable[[Measurements, Result], Iterator[str]]] = {
    "delay": _of_delays,
    "priority": _of_priorities,
    "timeout": _of_timeouts,
    "kill_worker": _of_kills,
    "cancel": _of_cancels,
    "monitors": _of_monitors,
}
