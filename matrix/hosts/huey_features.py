"""Huey's own revoke, rate limit, chord and statistics. It has no timers."""

import sys

from huey import Huey, chord
from huey.storage import BlackHoleStorage

from hosts import settings
from unijob._matrix import actions

given = settings()
# From a URL there is no host, and so no Huey for statistics to listen to.
huey = sys.modules["hosts.huey_host"].huey if "url" not in given else Huey("none", storage_class=BlackHoleStorage)
member = huey.task(name="member")(actions.perform)
rated = huey.task(name="rated")(huey.rate_limit("rated", actions.RATE, 1)(actions.perform))


def keep_statistics():
    from huey.contrib.stats import enable_stats
    from peewee import SqliteDatabase

    enable_stats(huey, SqliteDatabase(f"{given['folder']}/statistics.db", timeout=30))


if given["probe"] == "monitors":
    keep_statistics()


def send_rated(order):
    rated(order.action, order.mark)


def cancel(sent):
    sent.revoke()


def send_flow():
    huey.enqueue(chord([member.s("a second", "member") for _ in range(2)], last.s()))


@huey.task()
def last(values):
    actions.perform("note", "last")


def timer():
    return None


def default_limit():
    return None
