"""Trying a story in a process of its own, and shrinking one that fails."""

import importlib
import os
import pickle
import pkgutil
import signal
import traceback
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from itertools import takewhile

from simulation import invariants
from simulation.scheduler import adapt_unijob, simulated

_CPU_SECONDS = 60  # a story that takes longer is in a loop that never waits
_LINES_SHOWN = 150


def load():
    """Import unijob under the scheduler, since its modules make locks as they are imported."""
    import asyncio  # noqa: F401  These must have the real threads.
    import logging  # noqa: F401

    with simulated():
        from unijob._config import registry

        for package in ("unijob._execute", "unijob._features"):
            for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
                importlib.import_module(module.name)
        importlib.import_module("simulation.world")
        registry.load_libraries()
    adapt_unijob()


@dataclass
class Trial:
    story: object
    breaches: dict[str, str]
    lines: list[str]

    def tell(self, invariant):
        lines = self.lines
        if invariant not in ("nothing_stays", "no_error_escapes"):
            lines = list(takewhile(lambda line: "a year passes" not in line, lines))
        if len(lines) > _LINES_SHOWN:
            lines = [*lines[:_LINES_SHOWN], f"and {len(lines) - _LINES_SHOWN} more lines"]
        heading = f"Seed {self.story.seed} breaks {invariant}: {self.breaches[invariant]}"
        return "\n".join([heading, "", "The story:", str(self.story), "", "What happened:", *lines, ""])


def attempt(story):
    """A fork leaves nothing of one story to the next."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(_judge(story), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    if not answer:
        return Trial(story, {"the_story_ends": "Its process crashed, or ran out of time."}, [])
    return Trial(story, *pickle.loads(answer))


def _judge(story):
    from simulation.world import play

    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    with simulated():
        history = play(story)
        return invariants.breaches(story, history), history.lines


def shrink(trial, invariant):
    """Leave out events and options for as long as the invariant is still broken."""
    shrunk = True
    while shrunk:
        shrunk, position = False, 0
        candidates = list(_simpler(trial.story))
        while position < len(candidates):
            simpler = attempt(candidates[position])
            if invariant in simpler.breaches:
                trial, shrunk = simpler, True
                candidates = list(_simpler(trial.story))
            else:
                position += 1
    return trial


def _simpler(value):
    """Yield the values that lack something of this one: some items of a tuple, or a field that is not its default."""
    if isinstance(value, tuple):
        for size in (size for size in (8, 3, 1) if size < len(value)):  # a large cut makes all later attempts short
            for start in reversed(range(0, len(value), size)):
                yield value[:start] + value[start + size :]
        for index, item in enumerate(value):
            for simpler in _simpler(item):
                yield (*value[:index], simpler, *value[index + 1 :])
    elif is_dataclass(value):
        for field in sorted(fields(value), key=lambda field: field.name != "events"):
            now = getattr(value, field.name)
            if field.name in ("lasts", "target") or (field.name == "queue" and hasattr(value, "what")):
                continue
            if field.default is not MISSING and now != field.default:
                options = [field.default]
            else:
                options = _simpler(now)
            for option in options:
                simpler = replace(value, **{field.name: option})
                if getattr(simpler, "makes_sense", True):
                    yield simpler
