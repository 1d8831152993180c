"""Jobs that expire, are cancelled, rated or debounced, report progress, or form flows."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from decimal import Decimal

import unijob
from unijob import Debounce, Limit, Rate, Retry
from unijob._features.flows.plan import Plan
from unijob_contract import jobs, journal
from unijob_contract.samples import Colour, Line


@unijob.job(keep_result=60, retry=Retry(attempts=3, wait=0))
def runaway(how):
    journal.write("began")
    try:
        jobs.STALLS[how]()
    except unijob.JobCancelled:
        journal.write("told")
        raise


@unijob.job(keep_result=60)
async def runaway_async():
    journal.write("began")
    try:
        await asyncio.sleep(60)
    except unijob.JobCancelled:
        await asyncio.sleep(0.01)
        journal.write("told")
        raise


@unijob.job(keep_result=60)
def swallows(then_return):
    journal.write("began")
    while True:
        with suppress(unijob.JobCancelled):
            time.sleep(60)
        if then_return:
            return "tidied up"


@unijob.job(keep_result=60)
def brief(mark, seconds):
    journal.write(mark)
    time.sleep(seconds)


@unijob.job(retry=Retry(attempts=2, wait=60, jitter=0))
def retried(mark):
    jobs._follow(mark, ["OSError"])


@unijob.job(limit=Limit(group="one"))
def limited(mark, gated=False):
    journal.write(mark)
    if gated:
        journal.pass_gate()


@unijob.job
def in_steps():
    for name in ("fetch", "load"):
        unijob.step(name, lambda step: journal.write(step.name))


@unijob.job(rate=Rate(10, per=1, key=lambda mark, key="a": key))
def rated(mark, key="a"):
    journal.write(mark)


@unijob.job(rate=Rate(1, per=60, burst=2), retry=Retry(attempts=2, wait=0))
def slow(mark, plan=()):
    jobs._follow(mark, plan)


@unijob.job(rate=Rate(1, per=60), limit=Limit(group="one"))
def rated_and_limited(mark):
    journal.write(mark)


@unijob.job(debounce=Debounce(0.5, key=lambda page, text: page, max_wait=2))
def index(page, text):
    journal.write(page, text=text)
    if text == "gated":
        journal.pass_gate()
        journal.write("done")


@unijob.job(debounce=Debounce(5))
def refresh(page):
    journal.write(page)


@unijob.job(keep_result=60)
def exports():
    for done in range(10_001):
        unijob.current().report(done, 10_000, f"row {done}")
    journal.pass_gate()
    unijob.current().report("not a number")


@unijob.job
def priced(n: int) -> tuple[Line, Decimal]:
    journal.write(f"priced {n}")
    return Line(f"item {n}", Colour.RED), Decimal(n)


@unijob.job
async def totals(lines: list[tuple[Line, Decimal]], note: str = "") -> Line:
    journal.write("totals")
    return Line(f"{note}{sum(price for _, price in lines)} for {', '.join(line.sku for line, _ in lines)}", Colour.RED)


@unijob.job(discard_on=KeyError)
def member(mark, previous=None, plan=()):
    jobs._follow(mark, plan)
    return [mark, previous]


@unijob.job
def echo(value):
    return "x" * 2_000_000 if value == "too much" else value


@unijob.job
def alert(failure):
    journal.write("alert", error=failure.type)


def _die_once(method, after):
    """The whole worker is killed, the first time that a member's end comes to that write."""
    real = getattr(Plan, method)

    def dying(*given):
        value = real(*given) if after else None
        if "killed" not in journal.marks() and (method == "started" or "b" in journal.marks()):
            journal.write_outside("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        return value if after else real(*given)

    setattr(Plan, method, dying)


if gap := os.environ.get("DIE_AT"):
    _die_once(gap.split()[1], after=gap.startswith("after"))
