"""Jobs that share a process."""

import asyncio
import ctypes
import os
import socket
import threading
import time
from contextlib import suppress

import unijob
from unijob_contract import journal
from unijob_contract.jobs import tenant


def _runs(mark):
    return journal.marks().count(mark)


@unijob.job
def neighbour(mark):
    """Its first run waits at the gate."""
    first = not _runs(mark)
    journal.write(mark, crashes=unijob.current().envelope.crashes)
    if first:
        journal.pass_gate()
    journal.write(f"{mark} done")


@unijob.job
def segfaults():
    journal.write("segfault")
    ctypes.string_at(0)


@unijob.job(timeout=0.3, retry=unijob.Retry(on=unijob.JobTimeout, attempts=2, wait=0))
def in_recv():
    earlier = [entry.pid for entry in journal.read() if entry.mark == "recv"]
    journal.write("recv", overlaps=any(os.path.exists(f"/proc/{pid}") for pid in earlier))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)


@unijob.job(timeout=0.1)
def holds_the_gil():
    ctypes.PyDLL(None).sleep(600)


@unijob.job(timeout=1)
async def awaits(mark):
    journal.write(mark)
    await asyncio.sleep(0.7)
    journal.write(f"{mark} done")


@unijob.job
async def blocks(seconds):
    await asyncio.sleep(0.2)
    journal.write("blocks")
    time.sleep(seconds)


@unijob.job(timeout=0.5)
async def swallows():
    journal.write("swallows")
    while True:
        with suppress(BaseException):
            await asyncio.sleep(60)


@unijob.job(discard_on=unijob.JobTimeout, timeout=0.01)
def races(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def _who(name):
    journal.write("who", expected=name, tenant=tenant.get(), main=threading.current_thread() is threading.main_thread())


@unijob.job
def plainly(name):
    journal.write("in", expected=name)
    journal.pass_gate()
    _who(name)


@unijob.job
async def on_the_loop(name):
    journal.write("in", expected=name, loop=id(asyncio.get_running_loop()))
    while not os.path.exists("gate"):
        await asyncio.sleep(0.05)
    _who(name)


@unijob.job(limit=unijob.Limit(2))
def limited():
    journal.write("enter")
    time.sleep(0.1)
    journal.write("leave")


@unijob.job
def until_cancelled(mark):
    try:
        journal.write(mark)
        journal.pass_gate("never")
    except unijob.JobCancelled:
        journal.write(f"{mark} cancelled")
        raise


_kept = []


@unijob.job
def grows(megabytes):
    _kept.append(b"x" * (megabytes * 10**6))
    journal.write("grows")
