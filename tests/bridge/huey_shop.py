"""A Huey application as people write them. Only its last lines know of unijob."""

import json
import os
import signal
import time
from types import SimpleNamespace

from huey import CancelExecution, SqliteHuey, crontab, signals

import unijob_huey
from unijob_contract import journal

write = journal.write_outside
HAS_CHORDS = hasattr(signals, "SIGNAL_TIMEOUT")  # both came with Huey 3


def make(filename, periodic=False, **options):
    huey = SqliteHuey("shop", filename=filename, **options)

    @huey.task()
    def add(x, y):
        return x + y

    @huey.task()
    def note(mark):
        write(mark if isinstance(mark, str | int) else repr(mark))
        return mark

    @huey.task(retries=2, retry_delay=1, context=True)
    def flaky(failures, task=None):
        write("flaky", left=task.retries)
        if journal.marks().count("flaky") <= failures:
            raise ConnectionError("down")
        return "at last"

    @huey.task()
    @huey.lock_task("one")
    def locked():
        write("locked ran")

    @huey.task()
    def gated(mark):
        write(mark)
        journal.pass_gate()

    @huey.task()
    def dies(mark):
        write(mark)
        os.kill(os.getpid(), signal.SIGKILL)

    @huey.task()
    def slow():
        time.sleep(60)

    @huey.pre_execute()
    def refuse(task):
        if task.args == ("unwanted",):
            raise CancelExecution

    @huey.signal()
    def heard(signal, task, *error):
        write(f"signal {signal}", id=task.id)

    @huey.signal(signals.SIGNAL_INTERRUPTED)
    def send_again(signal, task, *error):
        if task.args == ("stubborn",):
            huey.enqueue(task)

    huey.on_startup("up")(lambda: write("startup"))
    huey.on_shutdown("down")(lambda: write("shutdown"))

    if periodic:

        @huey.periodic_task(crontab(minute="30", hour="2", day="13", day_of_week="5"))
        def unlucky():
            write("unlucky")

        @huey.periodic_task(lambda now: True, context=True)
        def always(task=None):
            write("always", id=task.id)

    unijob_huey.bridge(huey)
    return SimpleNamespace(**locals())


if given := os.environ.get("TEST_HUEY_SHOP"):
    huey = make(**json.loads(given)).huey
