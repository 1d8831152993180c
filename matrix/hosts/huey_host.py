import huey as package
from huey.exceptions import ConfigurationError

from hosts import BIN, attach, settings
from unijob._matrix import actions
from unijob._matrix.bench import NotApplicable
from unijob._matrix.subject import Refused
from unijob_huey import HueyAdapter

given = settings()


def make(name):
    if given["broker"] == "sqlite":
        return getattr(package, given.get("class", "SqliteHuey"))(name, filename=f"{given['folder']}/huey.db")
    return getattr(package, given.get("class", "RedisHuey"))(name, url=given["broker"])


# A queue is a Huey of its own, with a consumer of its own.
huey, other = make("default"), make("other")
tasks = {each.name: each.task()(actions.perform) for each in (huey, other)}

attach(lambda: HueyAdapter(huey))


def send(order):
    try:
        task = huey.task()(actions.perform_async) if order.coroutine else tasks[order.queue]
        task(
            order.action,
            order.mark,
            delay=order.delay,
            priority=None if order.priority is None else 9 - order.priority,
            timeout=order.timeout,
            retries=order.attempts and order.attempts - 1,
        )
    except (NotImplementedError, ConfigurationError) as error:
        raise Refused(str(error)) from None


def command(queues, concurrency=1):
    if len(queues) > 1:
        raise NotApplicable
    name = "huey" if queues == ["default"] else "other"
    return [BIN / "huey_consumer", f"{__name__}.{name}", "-w", str(concurrency), *given.get("flags", [])]


def remains():
    if huey.pending_count() or huey.scheduled_count():
        return "waiting"
    return None  # an error may be among its results, but that is not the task
