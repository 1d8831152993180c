"""The Celery app that unijob builds from a URL."""

from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.loaders.base import BaseLoader


class _NoConfigModule(BaseLoader):
    def read_configuration(self, env: str = "") -> None:
        pass


class App(Celery):
    """Takes nothing from the environment: CELERY_BROKER_URL and its kin belong to the host's own app."""

    backend_cls = "disabled"

    def __init__(self, name: str, for_tasks: Callable[[], Any], for_events: Callable[[], Any]) -> None:
        super().__init__(name, set_as_current=False, fixups=[], loader=_NoConfigModule)
        self._for_tasks, self._for_events = for_tasks, for_events
        self.conf.update(
            accept_content=["json"],
            task_acks_late=True,
            task_ignore_result=True,
            result_backend_thread_safe=True,
            worker_prefetch_multiplier=1,
            worker_disable_rate_limits=True,
            worker_enable_prefetch_count_reduction=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            worker_detect_quorum_queues=False,
            # Remote control would let a host's `celery control` revoke our jobs, and `inspect` show their arguments.
            worker_enable_remote_control=False,
            # Without remote control, a monitor cannot turn events on, so they always are.
            worker_send_task_events=True,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_channel_error_retry=True,
        )
        self.backend  # noqa: B018 (or each thread would search the installed packages for it)

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return self._for_tasks()

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return self._for_events()

    connection = connection_for_write
