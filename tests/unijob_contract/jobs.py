"""The jobs of the contract suite. This one module runs unchanged on every set-up."""

import asyncio
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextvars import ContextVar
from dataclasses import dataclass

import unijob
from unijob import Retry
from unijob_contract import journal
from unijob_contract.samples import Access, Colour, Line
from unijob_contract.waiting import wait_for


@unijob.job
def note(mark, secret=None):
    journal.write(mark)


@unijob.job(queue="mail", priority=2)
def mail(mark):
    journal.write(mark)


@unijob.job(queue=lambda mark, tenant: f"tenant-{tenant}", priority=lambda mark, tenant: tenant)
def per_tenant(mark, tenant):
    journal.write(mark)


@unijob.job(name="shop.renamed", aliases=["shop.original"])
def renamed(mark):
    journal.write(mark)


def _customer():
    """Only when it is needed, since every process of every test would import Pydantic."""
    from unijob_contract.values import Customer

    return Customer


@unijob.job
def echo(value: "Colour | Access | Line | _customer() | object"):
    journal.write("echo", value=ascii(value))


@unijob.job
def own_names(self, queue, timeout, *, priority, wait):
    journal.write("names", got=[self, queue, timeout, priority, wait])


@unijob.job
def held(mark, gate="gate"):
    journal.write(mark)
    journal.pass_gate(gate)
    journal.write(f"{mark} done")


@unijob.job
def parent(mark):
    note.enqueue(mark)


@unijob.job
async def on_the_loop(mark):
    await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    loop.jobs_seen = getattr(loop, "jobs_seen", 0) + 1
    journal.write(mark, jobs_seen=loop.jobs_seen)


@unijob.job
async def in_a_thread(mark):
    await asyncio.sleep(0.1)
    await asyncio.to_thread(journal.write, mark)


# Failures


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


ERRORS = {each.__name__: each for each in (KeyError, OSError, ValueError, SystemExit, Unprintable)}


def _follow(mark, plan):
    """Raise the plan's error for this run; succeed past its end."""
    runs = sum(entry.mark == mark for entry in journal.read())
    journal.write(mark)
    if runs < len(plan):
        raise unijob.Later(0.3) if plan[runs] == "Later" else ERRORS[plan[runs]](f"run {runs + 1} went wrong")


@unijob.job
def fails(mark, plan=("ValueError",), secret=None):
    _follow(mark, plan)


@unijob.job(
    retry=[Retry(on=KeyError, attempts=2, wait=0, then="discard"), Retry(on=OSError, attempts=3, wait=0.1)],
    discard_on=ValueError,
)
def ruled(mark, plan):
    _follow(mark, plan)


@unijob.job(retry=Retry(attempts=3, wait=lambda n, error: n, jitter=0))
def backs_off(mark, plan):
    _follow(mark, plan)


@unijob.job(retry=Retry(attempts=2, wait=0, queue="second-tries", priority=8))
def moves(mark, plan):
    _follow(mark, plan)


@unijob.job(retry=Retry(attempts=2, wait=0))
def mutates(items):
    journal.write("mutates", items=items)
    items.append("changed")
    assert unijob.current().attempt == 2


@unijob.job(retry=Retry(attempts=2, wait=0), optional=["retry"])
def fails_at_the_gate():
    journal.write("run")
    journal.pass_gate()
    raise OSError


@dataclass
class Order:
    id: int


def _load_order(id):
    journal.write("load")
    raise unijob.RecordNotFound(f"order {id}")


unijob.register_type(Order, "order", encode=lambda order: order.id, decode=_load_order)


@unijob.job(retry=Retry(on=unijob.RecordNotFound, attempts=2, wait=0, then="discard"))
def ships(order):
    journal.write("shipped")


@unijob.job
def dies(mark):
    journal.write(mark)
    os.kill(os.getpid(), signal.SIGKILL)


# Timeouts


def _spin():
    while True:
        sum(range(100))


def _silent_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)


STALLS = {
    "cpu": _spin,
    "sleep": lambda: time.sleep(60),
    "socket": _silent_socket,
    "regex": lambda: re.match(r"(a+)+$", "a" * 60 + "b"),
}


@unijob.job(timeout=0.4, discard_on=unijob.JobTimeout)
def stalls(how):
    began = time.monotonic()
    try:
        try:
            STALLS[how]()
        except Exception:
            journal.write("swallowed")
    except unijob.JobTimeout:
        journal.write(how, took=time.monotonic() - began)
        raise


@unijob.job(timeout=0.4, discard_on=unijob.JobTimeout)
async def stalls_async(how):
    began = time.monotonic()
    try:
        await asyncio.sleep(60) if how == "await" else _spin()
    except unijob.JobTimeout:
        await asyncio.sleep(0.05)
        journal.write(how, took=time.monotonic() - began)
        raise


@unijob.job(timeout=0.3, retry=Retry(on=unijob.JobTimeout, attempts=2, wait=0))
def runs_on():
    import psutil

    earlier = [pid for entry in journal.read() if entry.mark == "runs on" for pid in (entry.pid, entry.helper)]
    alive = [pid for pid in earlier if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
    try:
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        journal.write("runs on", helper=helper.pid, alive=alive)
        time.sleep(60)
    except BaseException:
        sum(range(10**13))  # C code that holds the GIL and looks at no signal


# Stopping and steps


@unijob.job
def until_stopping():
    journal.write("waiting")
    wait_for(lambda: unijob.current().stopping, 100)
    journal.write("stopping")


@unijob.job
def hogs(seconds):
    """Holds the GIL throughout, as C code can."""
    journal.write("hogs")
    ctypes.PyDLL(None).sleep(seconds)


@unijob.job
def kills_its_worker():
    journal.write("kills")
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


@unijob.job(retry=Retry(attempts=2, wait=0))
async def stepped():
    async def fetch(step) -> Line:
        journal.write("fetch")
        return Line("kept", Colour.RED)

    async def load(step):
        journal.write("load", cursor=step.cursor, kept=ascii(line))
        step.advance()
        if step.cursor < 3:
            raise OSError("each failure follows progress, so the rule's count starts again")

    journal.write("run")
    line = await unijob.astep("fetch", fetch)
    await unijob.astep("load", load, start=0)
    unijob.step("index", lambda step: journal.write("index"), isolated=True)


@unijob.job
def imports(items, pause_at, die_at=None):
    def load(step):
        for item in range(step.cursor, items):
            first_time = not any(entry.mark == item for entry in journal.read())
            journal.write(item)
            if item == pause_at:
                wait_for(lambda: unijob.current().stopping, 100)
            if item == die_at and first_time:
                os.kill(os.getpid(), signal.SIGKILL)
            step.advance(after=item)

    unijob.step("load", load, start=0)
    journal.write("imported")


# Hooks, events and context

tenant = ContextVar("tenant")
unijob.carry(tenant)


@unijob.job(retry=Retry(on=OSError, attempts=2, wait=0))
def for_tenant(mark, plan=(), child=False):
    journal.write(f"{mark} tenant", tenant=tenant.get(None))
    if child:
        for_tenant.enqueue(f"{mark} child")
    tenant.set("left behind")
    _follow(mark, plan)


@for_tenant.around_perform
def _around(run):
    journal.write("around", tenant=tenant.get(None))
    yield


@for_tenant.on_failure
@runs_on.on_failure
def _failed(run, error):
    journal.write("on_failure", tenant=tenant.get(None), error=type(error).__name__)


@unijob.subscribe
def _listen(event):
    if event.envelope.job == for_tenant.name and event.name != "enqueued":
        journal.write_outside("event", event=event.name, id=event.envelope.id)
