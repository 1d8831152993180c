"""Jobs whose runs are cut off."""

import os
import signal
import time

import unijob
from unijob_contract import jobs, journal  # noqa: F401


@unijob.job
def kills():
    journal.write("kills")
    time.sleep(0.1)  # by now its neighbour has started, if it may
    os.kill(os.getpid(), signal.SIGKILL)


@unijob.job
def neighbour():
    time.sleep(0.5)
    journal.write("neighbour")


@unijob.job
def waits():
    journal.write("begun")
    journal.pass_gate()
    journal.write("ended")


@unijob.job(timeout=0.1, retry=unijob.Retry(on=unijob.JobTimeout, attempts=2, wait=0))
def stuck_at_first():
    journal.write("stuck")
    if unijob.current().attempt == 1:
        sum(range(10**13))  # C code that holds the GIL and looks at no signal
