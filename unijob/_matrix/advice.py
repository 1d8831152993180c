"""What to choose, for each situation. The matrix's page and `unijob matrix` both give it before the detail."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    situation: str
    markdown: str
    topic: str | None = None
    """The `--broker` or the `--need` for which the command prints it."""

    @property
    def text(self) -> str:
        without_links = re.sub(r"\[([^]]+)]\([^)]+\)", r"\1", self.markdown)
        return f"{self.situation} {without_links}".replace("`", "")


ADVICE = [
    Advice(
        "You have one machine and no server.",
        'Use `unijob.configure("huey+sqlite:///jobs.db")` and `unijob worker`.',
        "sqlite",
    ),
    Advice(
        "You already run Celery, RQ, Dramatiq or Huey.",
        "[Attach to it](docs/attaching.md). You gain delays, timeouts and retries that hold, and a failed set.",
    ),
    Advice(
        "You run Redis.",
        "From a URL, all four give the same answers, so choose `celery+redis://` for Flower, `rq+redis://` for "
        "`rq info`, or else any. Turn on `appendonly`.",
        "redis",
    ),
    Advice(
        "You run RabbitMQ.",
        "Use `celery+amqp://` or `dramatiq+amqp://`. RabbitMQ hands a killed worker's job to another sooner than Redis "
        "does, but it cannot list jobs, and limits and the like need `store=`.",
        "rabbitmq",
    ),
    Advice(
        "You have only PostgreSQL.",
        'Install `unijob[procrastinate]`, call `unijob.configure("procrastinate+postgresql://user@host/db")` and run '
        "`unijob worker`. That gives every column, and keeps the store in the same database. To keep a stock worker, "
        "attach to Huey's `PostgresHuey`, which has one queue, or to django-tasks-db, which never gives a killed "
        "worker's job to another. django-tasks-db uses any database of Django's, and was measured on SQLite.",
        "postgresql",
    ),
    Advice(
        "You run Amazon SQS.",
        "[Attach to Celery](docs/attaching.md), with a store: `unijob.configure(CeleryAdapter(app), store=URL)`. "
        "The store is a Redis or an SQL database that every worker reaches, and it keeps delayed and failed jobs. "
        "A killed worker's job then comes back after the queue's visibility timeout, where Celery's stock settings "
        "lose it. SQS has no priorities.",
        "sqs",
    ),
    Advice(
        "Your jobs are async, or hundreds of them wait at once.",
        "Use any URL with [`unijob worker -t 100`](docs/workers.md#many-jobs-in-one-process), which runs them on one "
        "event loop, and keeps the other columns. arq, Taskiq and Procrastinate are made for asyncio, and each lacks "
        "some column: compare their rows. Attached to Celery or Huey, async jobs share a process only in a pool of "
        "threads, where a timeout cannot stop a blocking call.",
        "asyncio",
    ),
    Advice(
        "You use a backend without unijob.",
        "Read its Kills first, and then its row under [stops and kills](docs/measurements.md#stops-and-kills). They "
        "show the faults that testing on a laptop does not.",
    ),
    Advice(
        "You write a library.",
        "Count on the attached table. Delays and retries hold everywhere; mark the queue and the priority as "
        "`optional`.",
    ),
]


def on(topics: Sequence[str]) -> list[Advice]:
    return [advice for advice in ADVICE if advice.topic in topics]
