"""Celery's own cancel, rate and chord, and its timers."""

from celery import chord

from hosts.celery_host import app, given
from unijob._matrix import actions
from unijob._matrix.subject import OptionRefused

_LIMIT = app.conf.task_time_limit
if given["probe"] == "default_limit" and _LIMIT:
    app.conf.task_time_limit = 1

rated = app.task(name="rated", rate_limit=f"{actions.RATE}/s", shared=False)(actions.perform)
member = app.task(name="member", shared=False)(actions.perform)


def send_rated(order):
    rated.delay(order.action, order.mark)


def cancel(sent):
    try:
        app.control.revoke(sent.id, terminate=True)
    except Exception as error:  # SQS has no broadcast
        raise OptionRefused(type(error).__name__) from None


def send_flow():
    try:
        chord(member.si("a second", "member") for _ in range(2))(member.si("note", "last"))
    except NotImplementedError as error:
        raise OptionRefused(str(error).strip().partition(".")[0]) from None


def timer():
    with app.connection() as connection:
        seconds = getattr(connection.default_channel, "visibility_timeout", None)
    return seconds and {"seconds": seconds, "setting": "visibility_timeout", "then": "Back"}


def default_limit():
    return _LIMIT
