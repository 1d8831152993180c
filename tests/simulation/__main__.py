"""Run the simulation: `PYTHONPATH=tests python -m simulation 0 10000` tries the seeds from 0 up to 10,000."""

import argparse
import os
import sys
from collections import defaultdict

from simulation import search, stories


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed to stop before; without it, only the first is tried")
    parser.add_argument("--only", metavar="INVARIANT", help="pass over the breaches of all others")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="how many breaches to shrink and tell")
    options = parser.parse_args()

    search.load()
    seeds = range(options.first, options.end or options.first + 1)
    failures = defaultdict(list)
    for seed in seeds:
        trial = search.attempt(stories.draw(seed))
        for invariant in trial.breaches:
            if options.only in (None, invariant):
                failures[invariant].append(trial)
                print(f"Seed {seed} breaks {invariant}.", file=sys.stderr)  # a long run may be cut short
        if (seed + 1) % 100 == 0:
            print(f"Tried the seeds up to {seed}.", file=sys.stderr)

    for invariant, trials in list(failures.items())[: options.shrink]:
        shortest = min(trials, key=lambda trial: len(trial.lines))
        print(search.shrink(shortest, invariant).tell(invariant))
    for invariant, trials in failures.items():
        print(f"{invariant} is broken by {len(trials)} of {len(seeds)} seeds:")
        for trial in trials[:5]:
            print(f"  {trial.story.seed}: {trial.breaches[invariant].splitlines()[-1]}")
    if not failures:
        print(f"All invariants hold for {len(seeds)} seeds.")
    return 1 if failures else 0


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set must not differ from run to run
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
