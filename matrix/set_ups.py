"""The rows of the matrix, and the settings and pools that are tried beside the stock ones."""

from dataclasses import dataclass, field

# A pool cannot change the other answers.
POOL_PROBES = ("timeout", "term_main", "term_all", "kill_child", "kill_worker")
# Their answers can differ from one trial to the next, so each is run three times.
RACING = (*POOL_PROBES, "delay", "long_delay", "priority")

_SCHEDULER = ("`--with-scheduler`", {"flags": ["--with-scheduler"]})
_TEN_STEPS = ("`priority_steps`", {"conf": {"broker_transport_options": {"priority_steps": list(range(10))}}})
_LATE_ACKS = ("`task_acks_late`", {"conf": {"task_acks_late": True}})
_REJECT = (
    "`task_acks_late`, `task_reject_on_worker_lost`",
    {"conf": {"task_acks_late": True, "task_reject_on_worker_lost": True}},
)
_GRACEFUL = ("`-g TERM`", {"flags": ["-g", "TERM"]})
OWN_STORE = dict.fromkeys(["limit", "schedule", "cancel", "rate", "flow"], ("`store=`", {"own_store": True}))
_ASYNCIO = dict.fromkeys(["coroutine", "asyncio"], ("the `AsyncIO` middleware", {"asyncio": True}))
_RESULTS = ("a result backend", {"beside": True})
_LIMITER = dict.fromkeys(["rate", "flow"], ("a rate limiter's backend", {"beside": True}))


@dataclass
class SetUp:
    title: str
    host: str
    broker: str
    mends: dict = field(default_factory=dict)
    """By probe: the name of a setting, and the host's tuning for it."""
    alone_mends: dict = field(default_factory=dict)
    attached_mends: dict = field(default_factory=dict)
    pools: dict = field(default_factory=dict)
    needs_store: bool = False
    """Whether attaching to it takes `store=`, even for a delay."""


_CELERY = {
    "alone_mends": {"kill_worker": _LATE_ACKS, "kill_child": _REJECT, "poison": _REJECT, "flow": _RESULTS},
    "pools": {"threads": {"flags": ["-P", "threads"]}, "solo": {"flags": ["-P", "solo"]}},
}
_HUEY_MENDS = {"term_main": _GRACEFUL, "term_all": _GRACEFUL}
_HUEY_POOLS = {"process": {"flags": ["-k", "process"]}}


SET_UPS = [
    SetUp("Celery, Redis", "celery", "redis", {"priority": _TEN_STEPS}, **_CELERY),
    SetUp(
        "Celery, RabbitMQ",
        "celery",
        "amqp",
        {"priority": ("`task_queue_max_priority`", {"conf": {"task_queue_max_priority": 9}})},
        **_CELERY,
    ),
    SetUp(
        "RQ, Redis",
        "rq",
        "redis",
        alone_mends={"delay": _SCHEDULER, "long_delay": _SCHEDULER, "zones": _SCHEDULER},
        attached_mends={"priority": ("`priorities=True`", {"adapter": {"priorities": True}})},
        pools={"SimpleWorker": {"flags": ["-w", "rq.SimpleWorker"]}},
    ),
    SetUp("Dramatiq, Redis", "dramatiq", "redis", alone_mends=_ASYNCIO | _LIMITER),
    SetUp(
        "Dramatiq, RabbitMQ",
        "dramatiq",
        "amqp",
        {"priority": ("`max_priority`", {"options": {"max_priority": 9}})},
        alone_mends=_ASYNCIO | _LIMITER,
    ),
    SetUp(
        "Huey, Redis",
        "huey",
        "redis",
        _HUEY_MENDS | {"priority": ("`PriorityRedisHuey`", {"class": "PriorityRedisHuey"})},
        pools=_HUEY_POOLS,
    ),
    SetUp("Huey, SQLite", "huey", "sqlite", _HUEY_MENDS, pools=_HUEY_POOLS),
]
DJANGO = SetUp("django.tasks, django-tasks-db", "django", "sqlite")
# unijob's engine has no URL for these.
ONLY_HOSTS = [
    SetUp("Celery, SQS", "celery", "sqs", needs_store=True, **_CELERY),
    SetUp("Huey, PostgreSQL", "huey", "postgresql", _HUEY_MENDS, pools=_HUEY_POOLS),
    DJANGO,
]
LOCAL = {"Inline": "inline://", "Thread": "thread://?threads=1"}
