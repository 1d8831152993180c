"""The rows of the matrix, and the settings and pools that are tried beside the stock ones."""

from dataclasses import dataclass, field

# A pool cannot change the other answers.
POOL_PROBES = ("timeout", "term_main", "term_all", "kill_child", "kill_worker")

_SCHEDULER = ("`--with-scheduler`", {"flags": ["--with-scheduler"]})
_TEN_STEPS = ("`priority_steps`", {"conf": {"broker_transport_options": {"priority_steps": list(range(10))}}})
_LATE_ACKS = ("`task_acks_late`", {"conf": {"task_acks_late": True}})
_REJECT = (
    "`task_acks_late`, `task_reject_on_worker_lost`",
    {"conf": {"task_acks_late": True, "task_reject_on_worker_lost": True}},
)
_GRACEFUL = ("`-g TERM`", {"flags": ["-g", "TERM"]})
OWN_STORE = dict.fromkeys(["limit", "schedule"], ("`store=`", {"own_store": True}))
_ASYNCIO = ("`AsyncIO`", {"asyncio": True})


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


_CELERY = {
    "alone_mends": {"kill_worker": _LATE_ACKS, "kill_child": _REJECT},
    "pools": {"threads": {"flags": ["-P", "threads"]}, "solo": {"flags": ["-P", "solo"]}},
}
_HUEY_MENDS = {"term_main": _GRACEFUL, "term_all": _GRACEFUL}
_HUEY_POOLS = {"processes": {"flags": ["-k", "process"]}}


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
        alone_mends={"delay": _SCHEDULER, "long_delay": _SCHEDULER},
        attached_mends={"priority": ("`priorities=True`", {"adapter": {"priorities": True}})},
        pools={"SimpleWorker": {"flags": ["-w", "rq.SimpleWorker"]}},
    ),
    SetUp("Dramatiq, Redis", "dramatiq", "redis", alone_mends={"coroutine": _ASYNCIO}),
    SetUp(
        "Dramatiq, RabbitMQ",
        "dramatiq",
        "amqp",
        {"priority": ("`max_priority`", {"options": {"max_priority": 9}})},
        alone_mends={"coroutine": _ASYNCIO},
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
LOCAL = {"Inline": "inline://", "Thread": "thread://?threads=1"}
