"""The job that both sides run, and the settings of the current measurement."""

import json
import os
import time

SPEC = json.loads(os.environ.get("BENCHMARK", "{}"))
POOL = SPEC.get("pool", "").split()
STRIDE = 20


def options():
    """Those of unijob's job."""
    import unijob

    return {"rate": unijob.Rate(*SPEC["rate"], group=SPEC["name"])} if "rate" in SPEC else {}


def small(a, b):
    """Notes the time for one job in twenty, so that noting it costs next to nothing. One that waits always does."""
    if "waits" in SPEC:
        time.sleep(SPEC["waits"])
    if a % STRIDE == 0 or "waits" in SPEC:
        with open(SPEC["journal"], "a") as journal:
            journal.write(f"{a} {time.time()}\n")
