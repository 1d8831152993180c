"""A backend used directly: its usual call and its stock worker, with late acks and confirms, and without results."""

import sys
from functools import partial
from pathlib import Path

import work

BIN = Path(sys.executable).parent
backend, url, name = (work.SPEC[key] for key in ("backend", "broker", "name"))

if backend == "celery":
    from celery import Celery, chord

    app = Celery(name, broker=url, broker_transport_options={"confirm_publish": True})
    app.conf.update(task_acks_late=True, task_ignore_result=True, task_default_queue=name)
    send = app.task(work.small).delay
    if "members" in work.SPEC:
        app.conf.update(result_backend=url, task_ignore_result=False)

    @app.task(shared=False)
    def last(values):
        work.small(0, len(values))

    def send_chord(count):
        chord(send.__self__.s(1, 1) for _ in range(count))(last.s())

    command = [BIN / "celery", "-A", "direct", "worker", "--without-mingle", *(work.POOL or ["-c", "1"])]
elif backend == "rq":
    from redis import Redis
    from rq import Queue

    REDIS_URL = url
    send = partial(Queue(name, Redis.from_url(url)).enqueue, work.small, result_ttl=0)
    command = [BIN / "rq", *(work.POOL or ["worker"]), "--config", "direct", "--quiet", name]
elif backend == "dramatiq":
    import dramatiq
    from dramatiq.brokers.rabbitmq import RabbitmqBroker
    from dramatiq.brokers.redis import RedisBroker

    dramatiq.set_broker(
        RedisBroker(url=url) if url.startswith("redis") else RabbitmqBroker(url=url, confirm_delivery=True)
    )
    send = dramatiq.actor(work.small, queue_name=name).send
    command = [BIN / "dramatiq", "direct", *(work.POOL or ["--processes", "1", "--threads", "1"])]
elif backend == "procrastinate":
    import procrastinate

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
    task = app.task(work.small, name="small")
    if "procrastinate" not in Path(sys.argv[0]).name:  # its worker opens the app by itself
        app.open()
        if not app.check_connection():
            app.schema_manager.apply_schema()

    def send(a, b):
        task.defer(a=a, b=b)

    command = [BIN / "procrastinate", "--log-level", "warning", "--app", "direct.app", "worker", *work.POOL]
else:
    from huey import RedisHuey, SqliteHuey

    file = url.removeprefix("sqlite:///")
    huey = (
        RedisHuey(name, url=url, results=False) if url == file else SqliteHuey(name, filename=f"{file}2", results=False)
    )
    send = huey.task()(work.small)
    command = [BIN / "huey_consumer", "direct.huey", "--quiet", *work.POOL]


def send_all(count):
    if backend == "procrastinate":  # the only one with a call for many
        task.batch_defer(*({"a": n, "b": 1} for n in range(count)))
        return
    for n in range(count):
        send(n, 1)
