"""The application of the demo: three jobs, written once, and attached to whichever backend DEMO_BACKEND names.

The backend's stock worker imports this module. Run as a program, it sends the jobs.
"""

import json
import os
import time
from pathlib import Path

import unijob

BACKEND = os.environ["DEMO_BACKEND"]
FOLDER = Path(os.environ["DEMO_FOLDER"])
REDIS_SOCKET = os.environ.get("DEMO_REDIS")


@unijob.job(name="greet")
def greet(who: str) -> None:
    report("greeted", who=who)


@unijob.job(name="call_service", retry=unijob.Retry(on=ConnectionError, attempts=3, wait=0))
def call_service() -> None:
    attempt = unijob.current().attempt
    if attempt < 3:
        raise ConnectionError("the service is busy")
    report("called", attempt=attempt)


@unijob.job(name="remind")
def remind() -> None:
    report("reminded", after=time.time() - unijob.current().enqueued_at.timestamp())


def send() -> None:
    for _ in range(3):
        greet.enqueue("anyone")
    try:
        greet.using(priority=0).enqueue("urgent")
    except unijob.UnsupportedOption as refusal:
        report("refused", message=str(refusal))
    call_service.enqueue()
    remind.using(wait=3).enqueue()


def report(event: str, **details: object) -> None:
    with (FOLDER / "events").open("a") as events:
        events.write(json.dumps({"event": event, **details}) + "\n")


# Only this part knows a backend. `app` is what an application on that backend has already.
if BACKEND == "Huey":
    from huey import SqliteHuey

    from unijob_huey import HueyAdapter

    app = SqliteHuey(filename=str(FOLDER / "huey.db"))
    unijob.configure(HueyAdapter(app))
elif BACKEND == "Celery":
    from celery import Celery

    from unijob_celery import CeleryAdapter

    if REDIS_SOCKET:
        app = Celery("demo", broker=f"redis+socket://{REDIS_SOCKET}?virtual_host=1")
        app.conf.broker_transport_options = {"priority_steps": list(range(10))}
        unijob.configure(CeleryAdapter(app))
    else:
        messages = FOLDER / "messages"
        messages.mkdir(exist_ok=True)
        app = Celery("demo", broker="filesystem://")
        app.conf.broker_transport_options = {"data_folder_in": str(messages), "data_folder_out": str(messages)}
        unijob.configure(CeleryAdapter(app), store=f"sqlite:///{FOLDER}/store.db")
elif BACKEND == "RQ":
    from redis import Redis

    from unijob_rq import RQAdapter

    REDIS_URL = f"unix://{REDIS_SOCKET}?db=2"  # `rq worker --config` reads these two
    QUEUES = ["default.p0", "default"]
    unijob.configure(RQAdapter(Redis.from_url(REDIS_URL), priorities=True))
else:
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    from unijob_dramatiq import DramatiqAdapter

    app = RedisBroker(url=f"unix://{REDIS_SOCKET}?db=3")
    dramatiq.set_broker(app)
    unijob.configure(DramatiqAdapter(app))

if __name__ == "__main__":
    send()
