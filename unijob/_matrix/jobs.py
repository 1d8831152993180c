"""The probes' actions as unijob jobs. Importing this configures the URL of the current probe, if it has one."""

from unijob._config.settings import configure
from unijob._decorator import job
from unijob._features.schedules.declaring import schedule
from unijob._job.limit import Limit
from unijob._job.rate import Rate
from unijob._job.retry import Retry
from unijob._job.run import current
from unijob._matrix import actions

_spec = actions.spec()
_name = _spec["name"]

if "url" in _spec:
    configure(_spec["url"], queue_prefix=_name, queues=["*"], store=actions.store())

coroutine = job(name=f"{_name}.coroutine")(actions.perform_async)
by_attempts = {
    None: job(name=f"{_name}.None")(actions.perform),
    2: job(name=f"{_name}.2", retry=Retry(attempts=2, wait=0))(actions.perform),
    3: job(name=f"{_name}.3", retry=Retry(attempts=3, wait=0))(actions.perform),
}

if _spec.get("probe") == "limit":
    limited = job(name=f"{_name}.limited", limit=Limit(to=1))(actions.perform)

if actions.probing("rate"):
    rated = job(name=f"{_name}.rated", rate=Rate(actions.RATE))(actions.perform)

if _spec.get("probe") == "schedule":

    @job(name=f"{_name}.tick", queue=_spec.get("ticks_on"))
    def tick() -> None:
        actions.write(f"tick {int(current().enqueued_at.timestamp() // actions.TICK)}")

    schedule(_name, tick.prepare(), every=actions.TICK)
