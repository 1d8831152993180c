"""Jobs that start programs, hold the GIL or are killed, on a stock worker."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import unijob
from unijob._timings import timings
from unijob_contract import jobs, journal  # noqa: F401 (the worker gets those jobs too)

# A program that a shell has left behind, and one that it waits for. Each adds its process id to a file.
SCRIPT = "(sleep 120 & echo $! >> {0}); sleep 120 & echo $! >> {0}; wait"


def _in_a_thread(script):
    with ThreadPoolExecutor() as pool:
        pool.submit(subprocess.run, script, shell=True).result()


async def _awaited(script):
    await (await asyncio.create_subprocess_shell(script)).wait()


def _forked(script):
    process = multiprocessing.get_context("fork").Process(target=os.system, args=[script])
    process.start()
    process.join()


WAYS = {
    "run": lambda script: subprocess.run(script, shell=True, env={"PATH": os.environ["PATH"]}, check=False),
    "system": lambda script: os.system(script),  # noqa: PLW0108 (it is looked up at the call)
    "thread": _in_a_thread,
    "async": _awaited,
    "fork": _forked,
}


@unijob.job
def starts_programs(way, file):
    return WAYS[way](SCRIPT.format(file))


@unijob.job
def leaves_a_program():
    journal.write("left", program=subprocess.Popen(["sleep", "120"]).pid)


def _hold_the_gil(mark):
    journal.write(mark)
    if journal.marks() == [mark]:
        ctypes.PyDLL(None).usleep(int((timings.lease + timings.grace + 1.5) * 1e6))
    journal.write(f"{mark} done")


@unijob.job
def holds_the_gil(mark):
    _hold_the_gil(mark)


@unijob.job(limit=unijob.Limit(to=1))
def holds_the_gil_under_a_limit(mark):
    _hold_the_gil(mark)


@unijob.job
def is_killed_after_it_expires():
    journal.write("begun")
    if journal.marks().count("begun") == 1:
        time.sleep(max(unijob.current().envelope.expires_at.timestamp() - time.time(), 0))
        os.kill(os.getpid(), signal.SIGKILL)
