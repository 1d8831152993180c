"""Catching a task's message where Huey hands it to its storage.

`Huey.enqueue` would be too early: it sends the signals and makes the result handles, and djhuey keeps its own
reference to it.
"""

from typing import Any

from huey import Huey, signals
from msgspec import structs

from unijob.adapter import Bridge, Bridging, TaskMessage
from unijob.errors import BrokerError
from unijob_huey import stored
from unijob_huey.compat import emit, name_of
from unijob_huey.native import TASK
from unijob_huey.stored import StoredTask


class _Serialized(bytes):
    """A message that knows its task, so that it need not be read again."""

    task: Any
    name: str


def intercept(huey: Huey, bridging: Bridging) -> None:
    was_bridged = hasattr(huey, "unijob_bridging")
    huey.unijob_bridging = bridging
    if was_bridged:
        return
    serialize, create, read_periodic = huey.serialize_task, huey.create_storage, huey.read_periodic

    def serialize_task(task: Any) -> bytes:
        name = name_of(huey, task)
        if _is_native(huey, name):
            return bytes(serialize(task))
        data = _Serialized(serialize(task))
        data.task, data.name = task, name
        return data

    huey.serialize_task = serialize_task
    # Huey replaces its storage when its immediate mode is turned on or off.
    huey.create_storage = lambda: _diverted(huey, create())
    _diverted(huey, huey.storage)
    # A consumer that is still up would send each tick a second time.
    huey.read_periodic = lambda now: [task for task in read_periodic(now) if _is_native(huey, name_of(huey, task))]


def _is_native(huey: Huey, name: str) -> bool:
    """`TASK` is a job, on its way to this Huey's attached adapter."""
    return bool(huey.immediate or name == TASK or huey.unijob_bridging.is_native(name))


def _diverted(huey: Huey, storage: Any) -> Any:
    """Change the storage's class, and not the object, since the attached adapter sends through copies of that."""
    base = type(storage)

    def enqueue(self: Any, data: bytes, *args: Any, **kwargs: Any) -> None:
        if not isinstance(data, _Serialized):
            base.enqueue(self, data, *args, **kwargs)
        elif _send(huey, data).due and not huey.ready_to_run(data.task):
            emit(huey, signals.SIGNAL_SCHEDULED, data.task)  # as the consumer did, on reading such a message

    def add_to_schedule(self: Any, data: bytes, *args: Any, **kwargs: Any) -> None:
        if isinstance(data, _Serialized):
            _send(huey, data)
        else:
            base.add_to_schedule(self, data, *args, **kwargs)

    storage.__class__ = type(base.__name__, (base,), {"enqueue": enqueue, "add_to_schedule": add_to_schedule})
    return storage


def _send(huey: Huey, data: _Serialized) -> StoredTask:
    task = data.task
    whole = stored.of(huey, task, bytes(data))
    attempt = 1
    if hasattr(task, "unijob_run"):  # it is being retried
        earlier, earlier_attempt = task.unijob_run
        whole = structs.replace(earlier, data=whole.data, due=whole.due, expires=whole.expires)
        attempt = earlier_attempt + 1
        task.unijob_resent = True
    huey.unijob_bridging.send(describe(data.name, task, whole, attempt), task.args, task.kwargs)
    return whole


def describe(name: str, message: Any, whole: StoredTask, attempt: int = 1) -> TaskMessage:
    """`message` may also be a task, which has the same fields."""
    return TaskMessage(
        name=name,
        id=str(message.id),
        content=whole.dumps(),
        priority=Bridge.priority_for(message.priority or 0),
        has_priority=bool(message.priority),
        due=whole.due,
        expires=whole.expires,
        attempt=attempt,
    )


def publish_natively(huey: Huey, task: Any) -> None:
    """Put it on Huey's queue, without the signal that was sent at its call."""
    data = bytes(type(huey).serialize_task(huey, task))
    try:
        huey.storage.enqueue(data, task.priority)
    except Exception as error:  # each storage has errors of its own
        raise BrokerError(f"The storage of the Huey {huey.name!r} failed ({type(error).__name__}).") from error
