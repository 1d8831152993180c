"""Jobs that need a store."""

import os
import time
from decimal import Decimal

import unijob
from unijob import Limit, Retry
from unijob_contract import jobs, journal
from unijob_contract.samples import Colour, Line


def _work(mark, seconds):
    journal.write(mark)
    journal.pass_gate() if seconds is None else time.sleep(seconds)
    journal.write(f"{mark} done")


@unijob.job(limit=Limit(to=1, key=lambda mark, seconds=0, account="a": account, group="accounts"))
def alone(mark, seconds=0, account="a"):
    _work(mark, seconds)


@unijob.job(limit=Limit(to=1, key=lambda mark, seconds=0: "a", group="accounts"))
async def sibling(mark, seconds=0):
    _work(mark, seconds)


@unijob.job(limit=Limit(to=2, key=lambda mark, seconds=0: "a", group="accounts"))
def roomy(mark, seconds=0):
    _work(mark, seconds)


@unijob.job(limit=Limit(to=2))
def in_pairs(mark, seconds=0):
    _work(mark, seconds)


@unijob.job(limit=Limit(to=1, on_conflict="discard"), retry=Retry(attempts=2, wait=0), keep_result=60)
def single(mark, plan=()):
    jobs._follow(mark, plan)


@unijob.job(limit=Limit(on_conflict="discard"))
def lonely(mark):
    _work(mark, None)


@unijob.job(rate=unijob.Rate(2))
def paced(mark):
    journal.write(mark)


@unijob.job(limit=Limit())
def again(times):
    if times:
        again.enqueue(times - 1)


@unijob.job(keep_result=60)
async def prices(seconds=0) -> tuple[Line, Decimal]:
    _work("prices", seconds)
    return Line("kept", Colour.RED), Decimal("9.90")


@unijob.job(keep_result=60, retry=Retry(on=OSError, attempts=2, wait=0), discard_on=KeyError)
def planned(mark, plan=()):
    jobs._follow(mark, plan)
    return object() if mark == "unstorable" else mark


@unijob.job(keep_result=0.5)
def fleeting():
    return 1


if os.environ.get("EVERY"):
    unijob.schedule("often", jobs.note.prepare("tick"), every=float(os.environ["EVERY"]))
