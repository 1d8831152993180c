"""Reading a row of raw results: what it shows that a set-up can do, in a few words each."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from unijob._adapter.capabilities import Capabilities, TimeoutLevel
from unijob._matrix.actions import RATE, STALL
from unijob._matrix.probes import BACKLOG, DELAYS, LIMITED, RATED, TICKS, TIME_LIMIT, WINDOW, Result

Measurements = dict[str, Any]
"""The raw results of all probes for one view of one set-up."""

# Rounding a due time up to a whole second is late; anything before this is early.
_EARLY = -0.005
_AHEAD = 20  # of the backlog: what a worker may have fetched before the urgent job came


def _has_priority(result: Result) -> bool:
    return (result["position"] or BACKLOG) <= _AHEAD


def _has_delay(result: Result) -> bool:
    return len(result["late"]) == len(DELAYS) and min(result["late"]) >= _EARLY


def _stopped(result: Result, stall: str) -> bool:
    return bool(result["took"][stall] < STALL - 0.2)


def _queue_order(result: Result) -> str:
    if result["turns"] > 1:
        return "fair"
    return "strict" if result["first"] == "default" else "as sent"


def _timeout_level(result: Result) -> TimeoutLevel:
    if not _stopped(result, "cpu"):
        return TimeoutLevel.NONE
    if not _stopped(result, "sleep"):
        return TimeoutLevel.PYTHON
    if not _stopped(result, "catches everything"):
        return TimeoutLevel.INTERRUPTS
    return TimeoutLevel.KILLS


def _delayed(result: Result) -> str:
    if _has_delay(result):
        return "Yes"
    if len(result["late"]) == len(DELAYS) and min(result["late"]) > -1:  # as when a due time is rounded down
        return "No: early"
    return "No"


def _timeout(result: Result) -> str:
    if not _stopped(result, "cpu"):
        return "No"
    return "Job" if result["others_unlimited"] else "Global"


def _retries(result: Result) -> str:
    if result["runs"] == [2, 3]:
        return "Job"
    return "Global" if result["runs"][0] == result["runs"][1] > 1 else "No"


def _position(result: Result) -> str:
    place = result["position"]
    if not place:
        return "Not within a minute"
    return f"#{place} ({result['levels']} levels)" if _has_priority(result) else f"#{place}"


def _lateness(result: Result) -> str:
    late = result["late"]
    if len(late) != len(DELAYS):
        return f"{len(late)} of {len(DELAYS)} ran"
    return f"{min(late):+.1f} to {max(late):+.1f} s"


def _long_delay(result: Result) -> str:
    runs = {0: "Had not run", 1: "Once"}.get(result["runs"], f"{result['runs']} times")
    return runs + (", worker exits" if result["workers_exited"] else "")


def _failure(result: Result) -> str:
    if result["again_after"] is not None:
        return f"Retried after {result['again_after']} s"
    return {"failed": "Kept as failed", "waiting": "Waits for a retry"}.get(result["remains"], "Not kept")


def _interrupted(result: Result) -> str:
    if result["finishes"] > 1:
        return "Duplicated"
    if result["back_after"] is not None:
        return f"Back after {result['back_after']} s"
    if result["finishes"]:
        return "Finished"
    if result["remains"] != "waiting":
        return "Kept as failed" if result["remains"] else "Lost"
    timer = result["timer"]
    if not timer:
        return f"Not back within {WINDOW:g} s"
    if not timer["seconds"]:
        return "Stays marked as running"
    return f"{timer['then']} after about {timer['seconds'] / 60:.0f} min*"


def _outlives(result: Result) -> str:
    """A job outlives a kill if it ran again, or if the broker still has it and a timer will bring it back."""
    if result["finishes"] or result["back_after"] is not None:
        return "Yes"
    timer = result["timer"] or {}
    return "Yes" if result["remains"] == "waiting" and timer.get("then") == "Back" else "No"


def _poison(result: Result) -> str:
    runs = "1 run" if result["starts"] == 1 else f"{result['starts']} runs"
    if result["loops"]:
        return "Loops"
    return {"failed": f"Kept as failed after {runs}", "waiting": f"{runs} so far"}.get(result["remains"], "Lost")


def _zones(result: Result) -> str:
    if not result["same"]:
        return "Not run in either"
    return "On time" if result["other"] else "Shifted"


def _cancel(result: Result) -> str:
    if not result["waiting"]:
        return "No"
    return "Yes" if result["running"] else "Waiting only"


def _rate(result: Result) -> str:
    """One window's starts may all come at once, at either end."""
    allowed = RATED / RATE
    if result["ran"] < RATED or result["span"] < allowed / 2 - 2:
        return "No"
    return "Yes" if result["span"] >= allowed - 2 else "Per worker"


def _coroutine(result: Result) -> str:
    if not result["ran"]:
        return "No"
    return "Yes" if result.get("timeout_stops", True) else "Yes, but no timeout stops it"


def _monitors(result: Result) -> str:
    return ", ".join(name for name, works in result["shown"].items() if works) or "None"


def severity(probe: str, result: Result) -> tuple[float, ...]:
    """Give a key that sorts the worse result last. Of several trials, the worst is shown."""
    if result.keys() & {"refused", "applies", "silent"}:
        return (math.inf,)
    if probe == "delay":
        return -len(result["late"]), not _has_delay(result), max(result["late"], default=0)
    if probe == "long_delay":
        return result["workers_exited"], abs(result["runs"] - 1)
    if probe == "priority":
        return result["position"] or math.inf, -result["levels"]
    if probe == "timeout":
        unstopped = [stall for stall in result["took"] if not _stopped(result, stall)]
        return len(unstopped), sum(result["took"].values())
    # The rest strike at a running job. It is worst if it never finished, and next if it finished twice.
    if not result["finishes"]:
        return 2, ["failed", "waiting", None].index(result["remains"])
    return result["finishes"] > 1, -1 if result["back_after"] is None else result["back_after"]


def _limited(result: Result) -> str:
    if result["at_once"] > 1:
        return f"No: {result['at_once']} at once"
    return "Yes" if result["ran"] == LIMITED else f"No: {result['ran']} of {LIMITED} ran"


def _scheduled(result: Result) -> str:
    if result["doubled"]:
        return f"No: {result['doubled']} twice"
    return "Yes" if result["ran"] == TICKS else f"No: {result['ran']} of {TICKS} ran"


def stall(name: str) -> Callable[[Result], str]:
    def read(result: Result) -> str:
        took = result["took"][name]
        if not _stopped(result, name):
            return "No"
        if took < TIME_LIMIT + 1:
            return "Yes"
        if name == "catches everything":
            return f"Killed after {took:.0f} s"
        return f"Yes, after {took:.0f} s"

    return read


Reading = tuple[str, Callable[[Result], str]]
"""The name of a probe, and the function that puts its result into words."""

ASYNC: Reading = ("outside", lambda result: "Yes" if result["outside"] else "No")
QUEUES: Reading = ("queues", lambda result: "Yes" if result["separate"] else "No")
DELAYED: Reading = ("delay", _delayed)
PRIORITIES: Reading = ("priority", lambda result: "Job" if _has_priority(result) else "No")
TIMEOUT: Reading = ("timeout", _timeout)
RETRIES: Reading = ("retries", _retries)
KILLS: Reading = ("kill_worker", _outlives)
POSITION: Reading = ("priority", _position)
ORDER: Reading = ("order", lambda result: _queue_order(result).capitalize())
LATENESS: Reading = ("delay", _lateness)
LONG_DELAY: Reading = ("long_delay", _long_delay)
FAILURE: Reading = ("failure", _failure)
COROUTINE: Reading = ("coroutine", _coroutine)
LIMITS: Reading = ("limit", _limited)
SLOT: Reading = ("limit", lambda result: f"{result['free_after']} s" if result["ran"] else "Never")
SCHEDULES: Reading = ("schedule", _scheduled)
ZONES: Reading = ("zones", _zones)
POISON: Reading = ("poison", _poison)
DEFAULT_LIMIT: Reading = (
    "default_limit",
    lambda result: f"{result['seconds'] / 60:g} min" if result["seconds"] else "None",
)
CANCEL: Reading = ("cancel", _cancel)
RATES: Reading = ("rate", _rate)
FLOWS: Reading = ("flow", lambda result: "Yes" if result["marks"] == ["member finished"] * 2 + ["last"] else "No")
ASYNCIO: Reading = ("asyncio", lambda result: {0: "No", 1: "One"}.get(result["at_once"], "Many"))
MONITORS: Reading = ("monitors", _monitors)
INTERRUPTED: list[Reading] = [(probe, _interrupted) for probe in ("term_main", "term_all", "kill_child", "kill_worker")]

_OPTIONS = {QUEUES: "queue", DELAYED: "delay", PRIORITIES: "priority", TIMEOUT: "timeout", RETRIES: "retry"}


def words(result: Result, read: Callable[[Result], str]) -> str:
    if "refused" in result:
        return "No: refused"
    if "silent" in result:
        return "No: jobs don't run"
    return "N/A" if result.get("applies") is False else read(result)


def cell(row: Measurements, reading: Reading) -> str:
    """Give the stock answer, and the setting that was measured to change it."""
    probe, read = reading
    stock = words(row["results"][probe], read)
    mend = row["mended"].get(probe)
    mended = words(mend["result"], read) if mend else stock
    if mended == stock:
        return stock
    return f"{stock}; {mended.removeprefix('No: ')} with {mend['setting']}"


def disagreements(declared: Capabilities, results: dict[str, Result]) -> list[str]:
    """List where what an adapter states differs from what was measured."""
    found = []
    results = defaultdict(lambda: {"applies": False}, results)
    for (probe, read), option in _OPTIONS.items():
        measured = words(results[probe], read)
        is_declared, works = bool(getattr(declared, option)), not measured.startswith("No")
        if measured != "N/A" and is_declared != works:
            found.append(f"{option} is declared as {is_declared}, but measured as {measured!r}")
    if "took" in results["timeout"]:
        level = _timeout_level(results["timeout"])
        if level < declared.timeout:
            found.append(f"timeout is declared as {declared.timeout.name}, but measured as {level.name}")
    if declared.priority and results["priority"].get("levels", 10) != 10:
        found.append(f"priority is declared, but {results['priority']['levels']} levels of 10 were measured")
    if declared.queue_order:
        order = words(results["order"], _queue_order)
        if order not in (declared.queue_order, "N/A"):
            found.append(f"queue_order is declared as {declared.queue_order}, but measured as {order!r}")
    return found
