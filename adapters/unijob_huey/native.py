"""A host's Huey messages: those that carry a job, and its tasks' own."""

import gzip
import pickletools
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from itertools import islice
from typing import Any

from huey import Huey
from huey.api import Task

from unijob.adapter import Native, envelope_in, job_names
from unijob_huey import stored
from unijob_huey.compat import is_in_a_chord, replace_task

TASK = "unijob.run"


def content_of(huey: Huey, data: bytes) -> str | Callable[[], Native | str]:
    """Return the envelope in a message, or a function that unpickles it. See `Waiting.content`."""
    return envelope_in(_decompressed(huey, data), TASK) or partial(_read, huey, data)


def is_due_later(huey: Huey, data: bytes) -> bool:
    """This reads the pickle's instructions, and does not run them. Its class, id and name come before its `eta`."""
    plain = _decompressed(huey, data)
    if b"datetime" not in plain:
        return False
    with suppress(ValueError, TypeError):
        values = (
            value
            for code, value, _ in pickletools.genops(plain)
            if isinstance(value, str | bytes) or code.name == "NONE"
        )
        *_, kind, eta = islice(values, 7)
        if kind == "datetime" and isinstance(eta, bytes):
            due = datetime(eta)  # type: ignore[call-arg, arg-type]  # noqa: DTZ001 (the way in which a pickle makes one)
            return stored.aware(huey, due).timestamp() > time.time()
    return False


def _decompressed(huey: Huey, data: bytes) -> bytes:
    if getattr(huey.serializer, "comp", False):
        decompress = zlib.decompress if huey.serializer.use_zlib else gzip.decompress
        with suppress(OSError, EOFError, zlib.error):
            return bytes(decompress(data))
    return data


def call_in(name: str, message: Any, *, ties: str | None = None, **more: Any) -> Native:
    """`message` may also be a task, which has the same fields."""
    if message.on_complete or message.on_error or is_in_a_chord(message):
        ties = "is in a pipeline or chord, or has an error handler"
    return Native(
        name=name, id=str(message.id), args=message.args or (), kwargs=message.kwargs or {}, ties=ties, **more
    )


def adopt_tasks(huey: Huey, execute: Callable[[str, Any], object]) -> None:
    """Take the place of each task that has a job's name, before the first message is read.

    By then the consumer has imported its modules. Huey's own start-up hooks would miss its scheduler's process.
    """
    read = huey.deserialize_task

    @cache
    def register() -> None:
        for name in job_names():
            stand_in(huey, name, partial(execute, name))

    def deserialize_task(data: bytes) -> Any:
        register()
        return read(data)

    huey.deserialize_task = deserialize_task


def stand_in(huey: Huey, name: str, execute: Callable[[Any], object]) -> None:
    """Register a task class by which Huey reads the messages of that name."""
    module, _, short = name.rpartition(".")
    members = {"__module__": module, "execute": lambda task: execute(task)}  # noqa: PLW0108 (a partial is no method)
    replace_task(huey, name, type(short, (Task,), members))


def _read(huey: Huey, data: bytes) -> Native | str:
    message = huey.serializer.deserialize(data)
    if message.name == TASK:
        return str(message.args[1])
    whole = stored.of(huey, message, data)
    # Huey revokes one task, or all of a name.
    revoked = any(map(huey.storage.has_data_for_key, (f"r:{message.id}", f"rt:{message.name}")))
    ties = "is revoked" if revoked else None
    return call_in(message.name, message, ties=ties, due=whole.due, expires=whole.expires, content=whole.dumps)
