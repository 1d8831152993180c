import huey as package
from huey.exceptions import ConfigurationError

import unijob_huey
from hosts import BIN, attach, load_features, settings
from unijob._matrix import actions
from unijob._matrix.harness import NotApplicable
from unijob._matrix.subject import OptionRefused

given = settings()


def make(name):
    chosen = given.get("class", "SqliteHuey" if given["broker"] == "sqlite" else "RedisHuey")
    where = {"filename": f"{given['folder']}/huey.db"} if given["broker"] == "sqlite" else {"url": given["broker"]}
    if given["broker"].startswith("postgresql"):
        chosen = "PostgresHuey"
        where = {"dsn": given["broker"]}
    return getattr(unijob_huey if chosen.startswith("Leased") else package, chosen)(name, **where)


# A queue is a Huey of its own, with a consumer of its own.
huey, other = make("default"), make("other")
tasks = {each.name: each.task()(actions.perform) for each in (huey, other)}

attach(lambda: unijob_huey.HueyAdapter(huey, **given.get("adapter", {})))


def send(order):
    try:
        task = huey.task()(actions.perform_async) if order.coroutine else tasks[order.queue]
        return task(
            order.action,
            order.mark,
            delay=order.delay,
            priority=None if order.priority is None else 9 - order.priority,
            **{"timeout": order.timeout} if order.timeout else {},  # an older Huey has none
            retries=order.attempts and order.attempts - 1,
        )
    except (NotImplementedError, ConfigurationError) as error:
        raise OptionRefused(str(error)) from None


def command(queues):
    if len(queues) > 1:
        raise NotApplicable
    name = "huey" if queues == ["default"] else "other"
    return [BIN / "huey_consumer", f"{__name__}.{name}", "-w", str(actions.threads()), *given.get("flags", [])]


def remains():
    return huey.pending_count() + huey.scheduled_count(), 0  # an error among its results is not the task


load_features(__name__)
