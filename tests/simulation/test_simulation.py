"""The simulation's first seeds. It replaces time and threads, so it runs in a process of its own."""

import subprocess
import sys

SEEDS = 200

_WITHOUT_EXPIRY = """
from simulation import search
from simulation.stories import Call, Command, Enqueue, Job, Story

search.load()
from unijob._features.expiry import Expiry
from unijob._middleware import installed

installed()[:] = [middleware for middleware in installed() if not isinstance(middleware, Expiry)]
events = (
    Command(1, "pause", "mail"),
    Enqueue(1, Call("slow", "sync", takes=3, tenant="globex")),
    Enqueue(1.5, Call("urgent", "sync", expires=2, priority=0)),
)
trial = search.attempt(Story(7, (Job("sync", limit=1, keeps_result=True),), events))
assert search.attempt(trial.story) == trial
[invariant] = trial.breaches
print(search.shrink(trial, invariant).tell(invariant))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_every_invariant_holds():
    done = python("-m", "simulation", "0", str(SEEDS))
    if done.returncode:
        raise AssertionError(f"\n{done.stdout}{done.stderr}")
    assert done.stdout == f"All invariants hold for {SEEDS} seeds.\n"


def test_a_fault_is_found_the_same_each_time_and_told_as_a_short_story():
    done = python("-c", _WITHOUT_EXPIRY)
    assert done.stdout.startswith("Seed 7 breaks none_starts_after_its_expiry: urgent first started at 4."), done.stderr
    story, what_happened = done.stdout.partition("The story:\n")[2].split("\n\nWhat happened:\n")
    assert story.splitlines() == [
        "1 x unijob worker with 2 slots",
        "job sync(limit=1)",
        "     1.00  enqueue slow = sync(takes=3)",
        "     1.50  enqueue urgent = sync(expires=2)",
    ]
    assert "worker 0a STARTS urgent" in what_happened
