"""The matrix's probes. Each runs jobs on one set-up, and returns what it saw; `cells` turns that into words."""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise, takewhile
from typing import Any

import psutil

from unijob._execute.rules import MAX_CRASHES
from unijob._matrix.actions import AT_ONCE, AWAITED, STALL, STALLS, TICK, WORK
from unijob._matrix.harness import NotApplicable, ProbeHarness
from unijob._matrix.subject import OptionRefused, ThroughUnijob

Result = dict[str, Any]

BACKLOG = 300
"""How many jobs an urgent one has to pass."""
DELAYS = (1.2, 1.9, 2.5, 3.3)
"""They are fractional, to show a backend that rounds to whole seconds."""
LONG_DELAY = 18.0
"""It is several times the redelivery timeout that the probe sets."""
TIME_LIMIT = 1
"""The timeout of a job that stalls, in seconds."""
WINDOW = 32.0
"""How long a probe waits for a job to come back, in seconds."""
POISON_WINDOW = 45.0
LIMITED = 4
"""How many jobs meet a concurrency limit."""
TICKS = 8
"""How many ticks of a schedule are watched."""
RATED = 12
"""How many jobs meet a rate."""

_EACH_QUEUE = 40
_SETTLE = 1.0  # a backend acknowledges and fetches ahead in the background


def outside(bench: ProbeHarness) -> Result:
    """Find out whether a job runs outside its caller's thread."""
    bench.start()
    run = bench.flush("job")
    return {"outside": (run.pid, run.thread) != (os.getpid(), threading.get_ident())}


def queues(bench: ProbeHarness) -> Result:
    """Find out whether a worker leaves another queue's job alone."""
    _needs_workers(bench)
    bench.send("note", "other", queue="other")
    bench.start_idle()
    bench.flush("after")
    taken = bool(bench.seen("other"))
    bench.start("other")
    bench.expect("other")
    return {"separate": not taken}


def order(bench: ProbeHarness) -> Result:
    """Count how often a worker with two full queues changes between them."""
    _needs_workers(bench)
    for queue in ("other", "default"):
        for _ in range(_EACH_QUEUE):
            bench.send("note", queue, queue=queue)
    bench.start("default", "other")
    bench.wait(lambda: len(bench.marks()) == 2 * _EACH_QUEUE, bench.patience)
    marks = bench.marks()
    turns = sum(1 for earlier, later in pairwise(marks) if earlier != later)
    return {"ran": len(marks), "first": marks[0] if marks else None, "turns": turns}


def priority(bench: ProbeHarness) -> Result:
    """Hold the worker, and send a backlog at the last priority. Then send one job of each other, most urgent last."""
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
    bench.wait(lambda: len(bench.marks()) == BACKLOG + 11, bench.patience)  # nine more, the gate, and the first job
    ran = [int(mark) for mark in bench.marks() if mark.isdigit()]
    urgent = [level for level in ran if level < 9]
    # They were sent in the opposite order, so each step up is a level that the backend tells from the one before.
    levels = 1 + sum(1 for earlier, later in pairwise(urgent) if earlier < later)
    if 8 in ran and ran.index(8) < BACKLOG / 2:
        levels += 1  # it also tells 8 from the backlog's 9
    return {"position": ran.index(0) + 1 if 0 in ran else None, "levels": levels}


def delay(bench: ProbeHarness) -> Result:
    """Measure how late delayed jobs start on an idle worker."""
    bench.start_idle()
    due = {}
    for seconds in DELAYS:
        due[str(seconds)] = time.time() + seconds
        bench.send("note", str(seconds), delay=seconds)
    bench.wait(lambda: all(map(bench.seen, due)), max(DELAYS) + 12)
    return {"late": [round(run.at - at, 2) for mark, at in due.items() for run in bench.seen(mark)]}


def long_delay(bench: ProbeHarness) -> Result:
    """Count the runs of a job that is delayed past the broker's redelivery timeout."""
    _needs_workers(bench)
    bench.start_idle()
    bench.start()
    bench.send("note", "job", delay=LONG_DELAY)
    time.sleep(LONG_DELAY + 5)
    return {"runs": len(bench.seen("job")), "workers_exited": sum(each.poll() is not None for each in bench.workers)}


def timeout(bench: ProbeHarness) -> Result:
    """For each way to stall, measure the seconds until the job or its process ended."""
    bench.start_idle()
    took = {}
    for stall in STALLS:
        bench.send(stall, stall, timeout=TIME_LIMIT, attempts=None)
        began = bench.expect(stall)
        ended = partial(bench.seen, f"{stall} ended")
        bench.wait(partial(_has_ended, ended, began.pid), 2 * STALL)
        ended_at = ended()[0].at if ended() else time.time()  # a job that is killed writes no mark
        took[stall] = round(ended_at - began.at, 2)
        bench.flush(f"after {stall}")
    bench.send("work", "unlimited")
    bench.expect("unlimited")
    return {"took": took, "others_unlimited": bench.wait(partial(bench.seen, "unlimited finished"), WORK + STALL)}


def _has_ended(marks: Callable[[], object], pid: int) -> bool:
    try:
        return bool(marks() or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def retries(bench: ProbeHarness) -> Result:
    """Count the runs of two failing jobs that have different numbers of attempts."""
    bench.start_idle()
    for attempts in (2, 3):
        bench.send("fail", str(attempts), attempts=attempts)
    bench.wait(lambda: len(bench.seen("2")) >= 2 and len(bench.seen("3")) >= 3, 15)
    time.sleep(3)  # for a run too many to show
    return {"runs": [len(bench.seen("2")), len(bench.seen("3"))]}


def failure(bench: ProbeHarness) -> Result:
    """Watch what becomes of a failing job that has no options."""
    bench.start_idle()
    bench.send("fail", "job")
    bench.expect("job")
    bench.wait(lambda: len(bench.seen("job")) > 1, WINDOW if bench.has_workers else 1)
    runs = bench.seen("job")
    again_after = round(runs[1].at - runs[0].at) if len(runs) > 1 else None
    return {"again_after": again_after, "remains": _remains(bench)}


def coroutine(bench: ProbeHarness) -> Result:
    """Find out whether an `async def` job runs, and whether a timeout stops it while it awaits."""
    bench.start_idle()
    bench.send("note", "job", coroutine=True)
    bench.flush("after")
    if not bench.wait(partial(bench.seen, "job"), 3):
        return {"ran": False}
    try:
        return {"ran": True, "timeout_stops": is_timed_out(bench, coroutine=True)}
    except OptionRefused:
        return {"ran": True, "timeout_stops": False}


def is_timed_out(bench: ProbeHarness, *, coroutine: bool) -> bool:
    """Send a job that works for longer than its timeout, and tell whether it was stopped."""
    action = "awaits" if coroutine else "work"
    bench.send(action, action, timeout=TIME_LIMIT, coroutine=coroutine)
    bench.expect(action)
    return not bench.wait(partial(bench.seen, f"{action} finished"), WORK + 2)


def limit(bench: ProbeHarness) -> Result:
    """Run jobs with a limit of one on several workers, and kill the holder's worker while the others wait."""
    _needs_unijob(bench)
    try:  # on a queue of its own, or its worker would fetch the others ahead and die with them
        bench.send("gate", "holder", limited=True, queue="other")
        bench.start("other")
    except OptionRefused:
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
    changes = [{"job": 1, "job finished": -1}.get(mark, 0) for mark in bench.marks()]
    next_starts = [run.at for run in bench.seen("job") + bench.seen("holder")[1:]]
    return {
        "ran": len(bench.seen("job finished")),
        "at_once": max(*accumulate(changes), 1 + overtaken),
        "free_after": round(min(next_starts, default=0) - killed),
    }


def schedule(bench: ProbeHarness) -> Result:
    """Count the ticks of a schedule that two workers run, and those that come twice."""
    _needs_unijob(bench)
    for _ in range(2):
        bench.start()
        bench.launch(bench.subject.scheduler())
    bench.wait(lambda: len(bench.marks()) >= TICKS, bench.patience + TICKS * TICK)
    ticks = [int(mark.split()[1]) for mark in bench.marks()[:TICKS]]
    return {"ran": len(ticks), "doubled": len(ticks) - len(set(ticks))}


def zones(bench: ProbeHarness) -> Result:
    """A worker takes a delayed job and is replaced: by one in its own time zone, and then by one in another."""
    _needs_workers(bench)
    on_time = {}
    for mark, zone in (("same", "America/New_York"), ("other", "UTC")):
        os.environ["TZ"] = "America/New_York"
        if not bench.workers:
            bench.start_idle()
        due = time.time() + 5
        bench.send("note", mark, delay=5)
        bench.flush(f"after {mark}")
        time.sleep(_SETTLE)
        bench.workers[-1].terminate()
        bench.wait(lambda: bench.workers[-1].poll() is not None, 15)
        bench.kill_workers()
        time.sleep(2 * _SETTLE)  # until the broker has ended their last request
        os.environ["TZ"] = zone
        bench.start_idle()
        on_time[mark] = bench.wait(partial(bench.seen, mark), max(due - time.time(), 0) + 15)
    return on_time


def default_limit(bench: ProbeHarness) -> Result:
    """Find out whether the backend stops a job that has no timeout."""
    bench.start_idle()
    bench.send("work", "job")
    bench.expect("job")
    unlimited = bench.wait(partial(bench.seen, "job finished"), WORK + STALL)
    return {"seconds": None if unlimited else bench.subject.default_limit()}


def poison(bench: ProbeHarness) -> Result:
    """A job kills its own process each time. Workers that exit are replaced."""
    _needs_workers(bench)
    bench.start_idle()
    bench.send("dies", "job")
    bench.expect("job")

    def loops() -> bool:
        if bench.workers[-1].poll() is not None:
            bench.start()
        return len(bench.seen("job")) > MAX_CRASHES + 1

    looped = bench.wait(loops, POISON_WINDOW)
    return {"loops": looped, "starts": len(bench.seen("job")), "remains": _remains(bench)}


def cancel(bench: ProbeHarness) -> Result:
    """Cancel a job that waits with no worker up, one that waits behind another, and one that runs."""
    _needs_store(bench)
    bench.subject.cancel(bench.send("note", "unattended"))
    bench.start_idle()
    running = bench.send("long", "running")
    bench.expect("running")
    bench.subject.cancel(bench.send("note", "waiting"))
    time.sleep(2)
    bench.subject.cancel(running)
    bench.flush("after")
    bench.wait(partial(bench.seen, "running finished"), 3 * WORK)
    marks = {"unattended": "unattended", "waiting": "waiting", "running": "running finished"}
    return {case: not bench.seen(mark) for case, mark in marks.items()}


def rate(bench: ProbeHarness) -> Result:
    """Measure the seconds from the first start to the last, on two workers. It repeats until both have had a share."""
    _needs_store(bench)
    for _ in range(2):
        bench.start()
    bench.flush("idle")
    for batch in "abc":
        time.sleep(2 * _SETTLE)
        for _ in range(RATED):
            bench.send("note", batch, rated=True)
        bench.wait(lambda batch=batch: len(bench.seen(batch)) >= RATED, bench.patience)  # type: ignore[misc]
        if len({run.pid for run in bench.seen(batch)}) > 1:
            break
    runs = bench.seen(batch)
    return {"ran": len(runs), "span": round(runs[-1].at - runs[0].at, 1) if runs else 0}


def flow(bench: ProbeHarness) -> Result:
    """Note the order in which the members of a flow run."""
    _needs_store(bench)
    bench.start()
    bench.start_idle()
    bench.subject.send_flow()
    bench.wait(partial(bench.seen, "last"), WINDOW)
    time.sleep(2 * _SETTLE)  # for a run too many to show
    return {"marks": [mark for mark in bench.marks() if mark in ("member finished", "last")]}


def asyncio(bench: ProbeHarness) -> Result:
    """Count the `async def` jobs that one process runs at once, in a worker that is told to run that many."""
    _needs_workers(bench)
    bench.start_idle()
    return {"at_once": awaiting_at_once(bench, "awaits")}


def awaiting_at_once(bench: ProbeHarness, action: str) -> int:
    """Send jobs that await, and count those that one process has started when the first has finished."""
    for _ in range(AT_ONCE):
        bench.send(action, "job", coroutine=True)
    bench.wait(partial(bench.seen, "job finished"), AWAITED[action] + STALL)
    started = takewhile(lambda entry: entry.mark != "job finished", bench.journal())
    return max(Counter(entry.pid for entry in started if entry.mark == "job").values(), default=0)


def monitors(bench: ProbeHarness) -> Result:
    """Ask each of the backend's monitors whether it shows a job."""
    shown = bench.subject.monitors(bench)
    if shown is None:
        raise NotApplicable
    return {"shown": shown}


def _interrupted(strike: Callable[[ProbeHarness, Any, int], None], bench: ProbeHarness) -> Result:
    """Strike at a running job, and start a new worker as soon as the old one has gone, as a process manager would."""
    _needs_workers(bench)
    bench.start_idle()
    time.sleep(_SETTLE)
    bench.send("work", "job")
    run = bench.expect("job")
    time.sleep(_SETTLE)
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
        "back_after": round(starts[1].at - struck) if len(starts) > 1 else None,
        "remains": _remains(bench),
        "timer": bench.subject.timer(),
    }


def _remains(bench: ProbeHarness) -> str | None:
    """Say in which state the broker still has the job, if it does."""
    if bench.workers:  # RabbitMQ counts a message only once no worker holds it
        time.sleep(_SETTLE)
        bench.kill_workers()
        time.sleep(_SETTLE)
    waiting, failed = bench.subject.remains()
    if failed:
        return "failed"
    return "waiting" if waiting else None


def _needs_workers(bench: ProbeHarness) -> None:
    if not bench.has_workers:
        raise NotApplicable


def _needs_store(bench: ProbeHarness) -> None:
    _needs_workers(bench)
    bench.subject.require_store()


def _needs_unijob(bench: ProbeHarness) -> None:
    if not isinstance(bench.subject, ThroughUnijob):
        raise NotApplicable
    _needs_store(bench)


PROBES: dict[str, Callable[[ProbeHarness], Result]] = {
    "delay": delay,
    "timeout": timeout,
    "poison": poison,
    "zones": zones,
    "limit": limit,
    "schedule": schedule,
    "failure": failure,
    "long_delay": long_delay,
    "kill_worker": partial(_interrupted, lambda bench, worker, job: bench.signal_all(worker, job, signal.SIGKILL)),
    "kill_child": partial(_interrupted, lambda bench, worker, job: os.kill(job, signal.SIGKILL)),
    "term_all": partial(_interrupted, lambda bench, worker, job: bench.signal_all(worker, job, signal.SIGTERM)),
    "term_main": partial(_interrupted, lambda bench, worker, job: worker.terminate()),
    "cancel": cancel,
    "rate": rate,
    "flow": flow,
    "monitors": monitors,
    "asyncio": asyncio,
    "default_limit": default_limit,
    "outside": outside,
    "queues": queues,
    "order": order,
    "priority": priority,
    "retries": retries,
    "coroutine": coroutine,
}

TIMED = ("delay", "timeout", "priority")
"""These measure fractions of a second, or send hundreds of jobs, so they need a quiet machine."""
