"""The probes. Each runs jobs, and returns what it saw; `cells` turns that into words."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from unijob._matrix.actions import STALL, STALLS, TICK, WORK
from unijob._matrix.harness import NotApplicable, ProbeHarness
from unijob._matrix.subject import Refused, ThroughUnijob

Result = dict[str, Any]

BACKLOG = 300
DELAYS = (1.2, 1.9, 2.5, 3.3)
LONG_DELAY = 18.0
LIMIT = 1
WINDOW = 32.0
LIMITED = 4
TICKS = 8


def outside(bench: ProbeHarness) -> Result:
    bench.start()
    run = bench.flush("job")
    return {"outside": (run.pid, run.thread) != (os.getpid(), threading.get_ident())}


def queues(bench: ProbeHarness) -> Result:
    _needs_workers(bench)
    bench.send("note", "other", queue="other")
    bench.start_idle()
    bench.flush("after")
    taken = bool(bench.seen("other"))
    bench.start("other")
    bench.expect("other")
    return {"separate": not taken}


def order(bench: ProbeHarness) -> Result:
    _needs_workers(bench)
    for queue in ("other", "default"):
        for _ in range(40):
            bench.send("note", queue, queue=queue)
    bench.start("default", "other")
    bench.wait(lambda: len(bench.marks()) == 80, bench.patience)
    marks = bench.marks()
    return {"ran": len(marks), "first": marks[0] if marks else None, "turns": sum(a != b for a, b in pairwise(marks))}


def priority(bench: ProbeHarness) -> Result:
    """With the worker held, a backlog at the last priority, and then one job of each other, the most urgent last."""
    if not outside(bench)["outside"]:
        raise NotApplicable
    bench.send("gate", "gate", priority=9)
    bench.expect("gate")
    for _ in range(BACKLOG):
        bench.send("note", "9", priority=9)
    for level in range(8, -1, -1):
        bench.send("note", str(level), priority=level)
    time.sleep(0.5)  # the worker fetches ahead as far as it will
    bench.open_gate()
    bench.wait(lambda: len(bench.marks()) == BACKLOG + 11, bench.patience)
    ran = [int(mark) for mark in bench.marks() if mark.isdigit()]
    urgent = [level for level in ran if level < 9]
    passed = 8 in ran and ran.index(8) < BACKLOG / 2
    return {
        "position": ran.index(0) + 1 if 0 in ran else None,
        "levels": 1 + sum(a < b for a, b in pairwise(urgent)) + passed,
    }


def delay(bench: ProbeHarness) -> Result:
    bench.start_idle()
    due = {}
    for seconds in DELAYS:
        due[str(seconds)] = time.time() + seconds
        bench.send("note", str(seconds), delay=seconds)
    bench.wait(lambda: all(map(bench.seen, due)), max(DELAYS) + 12)
    return {"late": [round(run.at - at, 2) for mark, at in due.items() for run in bench.seen(mark)]}


def long_delay(bench: ProbeHarness) -> Result:
    _needs_workers(bench)
    bench.start_idle()
    bench.start()
    bench.send("note", "job", delay=LONG_DELAY)
    time.sleep(LONG_DELAY + 5)
    return {"runs": len(bench.seen("job")), "workers_exited": sum(each.poll() is not None for each in bench.workers)}


def timeout(bench: ProbeHarness) -> Result:
    """For each way to stall, the seconds until the job ended. A killed one has ended when the next one starts."""
    bench.start_idle()
    took = {}
    for stall in STALLS:
        bench.send(stall, stall, timeout=LIMIT, attempts=None)
        began = bench.expect(stall)
        bench.wait(partial(bench.seen, f"{stall} ended"), LIMIT + 1)
        following = bench.flush(f"after {stall}")
        took[stall] = round([*bench.seen(f"{stall} ended"), following][0].at - began.at, 2)
    bench.send("work", "unlimited")
    bench.expect("unlimited")
    return {"took": took, "others_unlimited": bench.wait(partial(bench.seen, "unlimited finished"), WORK + STALL)}


def retries(bench: ProbeHarness) -> Result:
    bench.start_idle()
    for attempts in (2, 3):
        bench.send("fail", str(attempts), attempts=attempts)
    bench.wait(lambda: len(bench.seen("2")) >= 2 and len(bench.seen("3")) >= 3, 15)
    time.sleep(3)  # a run too many
    return {"runs": [len(bench.seen("2")), len(bench.seen("3"))]}


def failure(bench: ProbeHarness) -> Result:
    bench.start_idle()
    bench.send("fail", "job")
    bench.expect("job")
    bench.wait(lambda: len(bench.seen("job")) > 1, WINDOW if bench.has_workers else 1)
    runs = bench.seen("job")
    return {"again_after": round(runs[1].at - runs[0].at) if runs[1:] else None, "remains": _remains(bench)}


def coroutine(bench: ProbeHarness) -> Result:
    bench.start_idle()
    bench.send("note", "job", coroutine=True)
    bench.flush("after")
    return {"ran": bench.wait(partial(bench.seen, "job"), 3)}


def limit(bench: ProbeHarness) -> Result:
    """Jobs with a limit of one on two workers. Then the holder's worker is killed, with another job waiting."""
    _needs_store(bench)
    try:  # on a queue of its own, or its worker would fetch the others ahead and die with them
        bench.send("gate", "holder", limited=True, queue="other")
        bench.start("other")
    except Refused:
        bench.send("gate", "holder", limited=True)
        bench.start()
    holder = bench.expect("holder")
    bench.start()
    bench.start()
    for _ in range(LIMITED):
        bench.send("a second", "job", limited=True)
    bench.wait(lambda: bench.seen("job"), 12)  # until the other workers are up, and have met the limit
    overtaken = len(bench.seen("job"))
    bench.signal_all(bench.workers[0], holder.pid, signal.SIGKILL)
    killed = time.time()
    bench.open_gate()
    bench.wait(lambda: len(bench.seen("job finished")) == LIMITED, 2 * WINDOW)
    steps = [{"job": 1, "job finished": -1}.get(mark, 0) for mark in bench.marks()]
    return {
        "ran": len(bench.seen("job finished")),
        "at_once": max(*accumulate(steps), 1 + overtaken),
        "free_after": round(min([run.at for run in bench.seen("job") + bench.seen("holder")[1:]] or [0]) - killed),
    }


def schedule(bench: ProbeHarness) -> Result:
    _needs_store(bench)
    for _ in range(2):
        bench.start()
        bench.launch(bench.subject.scheduler())
    bench.wait(lambda: len(bench.marks()) >= TICKS, bench.patience + TICKS * TICK)
    ticks = [int(mark.split()[1]) for mark in bench.marks()[:TICKS]]
    return {"ran": len(ticks), "doubled": len(ticks) - len(set(ticks))}


def _interrupted(strike: Callable[[ProbeHarness, Any, int], None], bench: ProbeHarness) -> Result:
    """Strike at a running job, and start a new worker as soon as the old one has gone, as a process manager would."""
    _needs_workers(bench)
    bench.start()
    bench.send("work", "job")
    run = bench.expect("job")
    [worker] = bench.workers
    strike(bench, worker, run.pid)
    struck = time.time()

    def finished() -> bool:
        if len(bench.workers) == 1 and worker.poll() is not None:
            bench.start()
        return bool(bench.seen("job finished"))

    if bench.wait(finished, WINDOW):
        bench.wait(lambda: finished() and len(bench.seen("job finished")) > 1, 2 * WORK)
    starts = bench.seen("job")
    return {
        "starts": len(starts),
        "finishes": len(bench.seen("job finished")),
        "back_after": round(starts[1].at - struck) if starts[1:] else None,
        "remains": _remains(bench),
    }


def _remains(bench: ProbeHarness) -> str | None:
    waiting, failed = bench.subject.remains()
    return "failed" if failed else "waiting" if waiting else None


def _needs_workers(bench: ProbeHarness) -> None:
    if not bench.has_workers:
        raise NotApplicable


def _needs_store(bench: ProbeHarness) -> None:
    _needs_workers(bench)
    if not isinstance(bench.subject, ThroughUnijob):
        raise NotApplicable
    bench.subject.require_store()


PROBES: dict[str, Callable[[ProbeHarness], Result]] = {
    "delay": delay,
    "timeout": timeout,
    "limit": limit,
    "schedule": schedule,
    "failure": failure,
    "long_delay": long_delay,
    "kill_worker": partial(_interrupted, lambda bench, worker, job: bench.signal_all(worker, job, signal.SIGKILL)),
    "kill_child": partial(_interrupted, lambda bench, worker, job: os.kill(job, signal.SIGKILL)),
    "term_all": partial(_interrupted, lambda bench, worker, job: bench.signal_all(worker, job, signal.SIGTERM)),
    "term_main": partial(_interrupted, lambda bench, worker, job: worker.terminate()),
    "outside": outside,
    "queues": queues,
    "order": order,
    "priority": priority,
    "retries": retries,
    "coroutine": coroutine,
}

TIMED = ("delay", "timeout")
"""These measure fractions of a second, so they need a quiet machine."""
