"""The probe of a combination: one worker is tried for every ability that `unijob matrix --need` lists it for."""

import signal
import time
from collections.abc import Callable
from functools import partial

from unijob._matrix import actions, cells
from unijob._matrix.actions import WORK
from unijob._matrix.harness import ProbeHarness, Silent
from unijob._matrix.probes import RATED, WINDOW, Result, awaiting_at_once, is_timed_out
from unijob._matrix.subject import OptionRefused

TOGETHER = "together"

_BACKLOG = 30
_DELAY = 3
_SETTLE = 1.0  # a backend acknowledges in the background


def together(bench: ProbeHarness) -> Result:
    """Try each of the spec's `abilities`, which are named as their own probes are, on the same worker."""
    wanted = actions.spec()["abilities"]
    held = {}
    for ability, check in CHECKS.items():
        if ability not in wanted:
            continue
        if not bench.workers and check is not _puts_the_urgent_first:
            bench.start_idle()
        try:
            held[ability] = check(bench)
        except (OptionRefused, Silent):
            held[ability] = False
    return {"held": held}


def _puts_the_urgent_first(bench: ProbeHarness) -> bool:
    """The backlog is sent before the worker starts, since one job cannot hold a worker that runs several."""
    backlog = max(_BACKLOG, 10 * actions.threads())  # jobs that are taken at once may start in any order
    for _ in range(backlog):
        bench.send("note", "backlog", priority=9)
    bench.send("note", "urgent", priority=0)
    bench.start()
    bench.expect("urgent")
    bench.wait(lambda: len(bench.seen("backlog")) >= backlog, bench.patience)
    return bench.marks().index("urgent") < backlog / 2


def _leaves_other_queues(bench: ProbeHarness) -> bool:
    bench.send("note", "other", queue="other")
    bench.flush("after other")
    return not bench.seen("other")


def _delays(bench: ProbeHarness) -> bool:
    due = time.time() + _DELAY
    started: float = bench.flush("delayed", delay=_DELAY).at
    return started > due - 1  # up to a second early is a delay with a catch


def _retries(bench: ProbeHarness) -> bool:
    bench.send("fail", "retried", attempts=3)
    return bench.wait(lambda: len(bench.seen("retried")) == 3, WINDOW)


def _times_out(bench: ProbeHarness) -> bool:
    if not is_timed_out(bench, coroutine=False):
        return False
    return not actions.probing("asyncio") or is_timed_out(bench, coroutine=True)


def _cancels(bench: ProbeHarness) -> bool:
    running = {"long": bench.send("long", "long")}
    if actions.probing("asyncio"):
        running["awaits long"] = bench.send("awaits long", "awaits long", coroutine=True)
    for mark, sent in running.items():
        bench.expect(mark)
        bench.subject.cancel(sent)
    return not bench.wait(lambda: any(bench.seen(f"{mark} finished") for mark in running), 3 * WORK + 1)


def _keeps_a_rate(bench: ProbeHarness) -> bool:
    for _ in range(RATED):
        bench.send("note", "rated", rated=True)
    first = bench.expect("rated")
    bench.wait(lambda: len(bench.seen("rated")) >= RATED, bench.patience)
    runs = bench.seen("rated")
    _, read = cells.RATES
    return read({"ran": len(runs), "span": runs[-1].at - first.at}) == "Yes"


def _runs_a_flow(bench: ProbeHarness) -> bool:
    bench.subject.send_flow()
    last = bench.expect("last")
    return len([member for member in bench.seen("member finished") if member.at <= last.at]) == 2


def _awaits_many(bench: ProbeHarness) -> bool:
    # The jobs are long because Huey's idle threads look for work less and less often.
    at_once = awaiting_at_once(bench, "awaits long")
    bench.wait(lambda: len(bench.seen("job finished")) >= actions.AT_ONCE, WINDOW)
    return at_once > 1


def _keeps_a_killed_job(bench: ProbeHarness) -> bool:
    """The probe `kill_worker` has shown that a job which the broker keeps comes back, so this does not wait."""
    time.sleep(_SETTLE)
    bench.send("long", "killed")
    run = bench.expect("killed")
    time.sleep(_SETTLE)
    bench.signal_all(bench.workers[0], run.pid, signal.SIGKILL)
    time.sleep(_SETTLE)
    return bench.wait(partial(_has_a_job, bench), 5)


def _has_a_job(bench: ProbeHarness) -> bool:
    waiting, _ = bench.subject.remains()
    return bool(waiting)


# The first starts the worker, and the last kills it.
CHECKS: dict[str, Callable[[ProbeHarness], bool]] = {
    "priority": _puts_the_urgent_first,
    "asyncio": _awaits_many,
    "queues": _leaves_other_queues,
    "delay": _delays,
    "retries": _retries,
    "timeout": _times_out,
    "cancel": _cancels,
    "rate": _keeps_a_rate,
    "flow": _runs_a_flow,
    "kill_worker": _keeps_a_killed_job,
}
