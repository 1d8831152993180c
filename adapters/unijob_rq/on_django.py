"""Attaching to django-rq, for `UNIJOB = {"backend": "django_rq"}`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from unijob.adapter import DEFAULT_QUEUE, Capabilities, Envelope, InlineAdapter
from unijob.errors import ConfigurationError
from unijob_rq.adapter import RQAdapter

_OWN = {"ASYNC", "DEFAULT_TIMEOUT", "DEFAULT_RESULT_TTL"}  # the settings in which two queues of one Redis may differ


class DjangoRQAdapter(RQAdapter):
    """Its queues are those of RQ_QUEUES that are on the same Redis as "default"."""

    def __init__(self, *, adopt: bool = False) -> None:
        if DEFAULT_QUEUE not in self._settings:
            raise ConfigurationError('RQ_QUEUES has no queue "default", which jobs use unless they name one; add it.')
        queue = import_module("django_rq").get_queue(DEFAULT_QUEUE)
        super().__init__(queue.connection, serializer=self._settings[DEFAULT_QUEUE].get("SERIALIZER"), adopt=adopt)
        self._inline = InlineAdapter(
            self.name, "It runs jobs in the caller; take ASYNC=False out of RQ_QUEUES.", propagates=lambda: False
        )

    @property
    def _settings(self) -> Any:
        return import_module("django.conf").settings.RQ_QUEUES

    @property
    def in_caller(self) -> bool:  # type: ignore[override]
        """It is never so in a worker: the jobs that it is given need their retries and their failed set."""
        return not (self._in_worker or self._settings[DEFAULT_QUEUE].get("ASYNC", True))

    in_process = in_caller

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self._inline.batch_size if self.in_caller else RQAdapter.batch_size

    def capabilities(self, queue: str) -> Capabilities:
        if self.in_caller:
            return self._inline.capabilities(queue)
        is_on_the_same_redis = self._redis_settings(queue) == self._redis_settings(DEFAULT_QUEUE)
        fixes = {
            "queue": f'Add {queue!r} to RQ_QUEUES, with the settings of "default".',
            "priority": "django-rq has none; use a queue.",
        }
        return replace(super().capabilities(queue), queue=is_on_the_same_redis, usual_worker_reads=True, fixes=fixes)

    def _redis_settings(self, queue: str) -> dict[str, object]:
        return {name: value for name, value in self._settings.get(queue, {}).items() if name not in _OWN}

    def send(self, envelopes: Sequence[Envelope]) -> None:
        if self.in_caller:
            self._inline.send(envelopes)
        else:
            super().send(envelopes)

    def store(self) -> Any:
        return None if self.in_caller else super().store()

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"python manage.py rqworker {' '.join(queues)}"
