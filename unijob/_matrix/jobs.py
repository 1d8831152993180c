"""The probes' actions as unijob jobs. Importing this configures the URL of the current probe, if it has one."""

from unijob._config.retry import Retry
from unijob._config.settings import configure
from unijob._declare.job import job
from unijob._matrix import actions

_spec = actions.spec()
_name = _spec["name"]

if "url" in _spec:
    configure(_spec["url"], queue_prefix=_name, queues=["*"])

coroutine = job(name=f"{_name}.coroutine")(actions.perform_async)
by_attempts = {
    attempts: job(name=f"{_name}.{attempts}", retry=Retry(attempts=attempts, wait=0) if attempts else None)(
        actions.perform
    )
    for attempts in (None, 2, 3)
}
