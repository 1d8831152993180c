from functools import cache

from procrastinate import App, PsycopgConnector

from hosts import BIN, settings
from unijob._matrix import actions

given = settings()
app = App(connector=PsycopgConnector(conninfo=given["broker"]))

# Retries belong to a task, so there is one for each number of attempts.
tasks = {
    attempts: app.task(name=f"perform.{attempts}", retry=attempts - 1)(actions.perform_on_a_loop)
    for attempts in (1, 2, 3)
}

if given.get("retry_stalled"):

    @app.periodic(cron="* * * * * */5")
    @app.task(name="retry_stalled")
    async def retry_stalled(timestamp):
        """This is the recipe in its manual, with shorter times. A worker's heart beats every 10 s."""
        for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=15):
            await app.job_manager.retry_job(job)


@cache
def connect():
    app.open()
    app.schema_manager.apply_schema()


def send(order):
    connect()
    options = {"queue": order.queue}
    if order.priority is not None:
        options["priority"] = 9 - order.priority
    if order.delay:
        options["schedule_in"] = {"seconds": order.delay}
    return tasks[order.attempts or 1].configure(**options).defer(action=order.action, mark=order.mark)


def cancel(job_id):
    app.job_manager.cancel_job_by_id(job_id, abort=True)


def command(queues):
    connect()
    options = ["--queues", ",".join(queues), "--concurrency", str(actions.threads())]
    return [BIN / "procrastinate", "--app", f"{__name__}.app", "worker", *options]


def remains():
    states = [job.status for job in app.job_manager.list_jobs(queue="default") if job.task_name != "retry_stalled"]
    return states.count("todo") + states.count("doing"), states.count("failed")


def timer():
    """Nothing looks for a killed worker's job, unless the application has a task for that."""
    return {"seconds": None}


def default_limit():
    return None
