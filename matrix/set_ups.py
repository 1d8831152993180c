"""The rows of the matrix, and the settings and pools that are tried beside the stock ones."""

from dataclasses import dataclass, field

from unijob._matrix.summary import BY_POOL

_STRIKES = ("term_main", "term_all", "kill_child", "kill_worker")
# A pool cannot change the other answers.
POOL_PROBES = tuple(dict.fromkeys([*BY_POOL, *_STRIKES]))
# Their answers can differ from one trial to the next, so `--repeats` runs them several times.
RACING = (*_STRIKES, "timeout", "delay", "long_delay", "priority")

_SCHEDULER = ("`--with-scheduler`", {"flags": ["--with-scheduler"]})
_TEN_STEPS = ("`priority_steps`", {"conf": {"broker_transport_options": {"priority_steps": list(range(10))}}})
_REJECT = (
    "`task_acks_late`, `task_reject_on_worker_lost`",
    {"conf": {"task_acks_late": True, "task_reject_on_worker_lost": True}},
)
_GRACEFUL = ("`-g TERM`", {"flags": ["-g", "TERM"]})
STORE = ("`store=`", {"own_store": True})
OWN_STORE = dict.fromkeys(["limit", "schedule", "cancel", "rate", "flow"], STORE)
_ASYNCIO = dict.fromkeys(["coroutine", "asyncio"], ("the `AsyncIO` middleware", {"asyncio": True}))
_RESULTS = ("a result backend", {"beside": True})
_LIMITER = dict.fromkeys(["rate", "flow"], ("a rate limiter's backend", {"beside": True}))
_TEN_QUEUES = (
    "`priorities=True`",
    {"adapter": {"priorities": True}, "shown_flags": ["default.p{0..4}", "default", "default.p{6..9}"]},
)
_TASKIQ_SCHEDULER = ("`taskiq scheduler --update-interval 1`", {"scheduler": True})
_STALLED = ("a periodic task that retries stalled jobs", {"retry_stalled": True})

# By host: its worker's command as `unijob matrix` shows it, and what makes that run several jobs at once.
COMMANDS = {
    "celery": ("celery -A APP worker", "-c N"),
    "rq": ("rq worker --config APP", ""),
    "dramatiq": ("dramatiq APP", "--threads N"),
    "huey": ("huey_consumer APP.huey", "-w N"),
    "django": ("manage.py db_worker", ""),
    "procrastinate": ("procrastinate --app APP.app worker", "--concurrency N"),
    "taskiq": ("taskiq worker APP:broker", "--max-async-tasks N"),
    "arq": ("arq APP.WorkerSettings", ""),
}
UNIJOB_COMMAND = ("unijob worker -A APP", "-t N")

# By host: the packages whose versions the matrix lists.
PACKAGES = {
    "celery": ["Celery", "kombu", "Flower"],
    "rq": ["RQ"],
    "dramatiq": ["Dramatiq"],
    "huey": ["Huey"],
    "django": ["Django", "django-tasks-db"],
    "procrastinate": ["Procrastinate"],
    "taskiq": ["Taskiq", "taskiq-redis"],
    "arq": ["arq"],
}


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
    pops_first: bool = False
    """Whether its stock worker takes a job from the broker before it records it. No probe can hit that instant."""
    views: tuple = ("alone", "attached", "URL")
    also_on: tuple = ()
    """The other brokers that it runs on, which are not measured."""
    unprobed: tuple = ()
    """The probes that its host has no code for."""
    apart: str | None = None
    """A requirement that conflicts with the others, and so is installed in a folder of its own."""


_CELERY = {
    "alone_mends": {"kill_worker": _REJECT, "kill_child": _REJECT, "poison": _REJECT, "flow": _RESULTS},
    "pools": {"threads": {"flags": ["-P", "threads"]}, "solo": {"flags": ["-P", "solo"]}},
}
_HUEY_MENDS = {"term_main": _GRACEFUL, "term_all": _GRACEFUL}
_HUEY_POOLS = {"process": {"flags": ["-k", "process"]}}


SET_UPS = [
    SetUp("Celery, Redis", "celery", "redis", {"priority": _TEN_STEPS}, pops_first=True, **_CELERY),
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
        attached_mends={"priority": _TEN_QUEUES},
        pools={"SimpleWorker": {"flags": ["-w", "rq.SimpleWorker"]}},
        pops_first=True,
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
        pops_first=True,
    ),
    SetUp("Huey, SQLite", "huey", "sqlite", _HUEY_MENDS, pools=_HUEY_POOLS, pops_first=True),
]
_NO_URL = ("alone", "attached")
DJANGO = SetUp("django.tasks, django-tasks-db", "django", "sqlite", views=_NO_URL, also_on=("postgresql",))
# unijob's engine has no URL for these.
ONLY_HOSTS = [
    SetUp("Celery, SQS", "celery", "sqs", needs_store=True, views=_NO_URL, **_CELERY),
    SetUp("Huey, PostgreSQL", "huey", "postgresql", _HUEY_MENDS, pools=_HUEY_POOLS, pops_first=True, views=_NO_URL),
    DJANGO,
]
# The queues that people weigh against those. unijob attaches to none of them.
OTHERS = [
    SetUp(
        "Procrastinate, PostgreSQL",
        "procrastinate",
        "postgresql",
        {"kill_worker": _STALLED, "kill_child": _STALLED},
        views=("alone", "URL"),
        unprobed=("monitors",),
    ),
    SetUp(
        "Taskiq, Redis",
        "taskiq",
        "redis",
        dict.fromkeys(["delay", "long_delay", "zones"], _TASKIQ_SCHEDULER)
        | {"retries": ("`SimpleRetryMiddleware`", {"retry": True})},
        views=("alone",),
        unprobed=("monitors",),
    ),
    SetUp(
        "arq, Redis",
        "arq",
        "redis",
        {"cancel": ("`allow_abort_jobs`", {"abort": True})},
        views=("alone",),
        unprobed=("monitors",),
        apart="arq>=0.28,<1",  # it needs redis-py 5, and taskiq-redis needs 8
    ),
]
LOCAL = {"Inline": "inline://", "Thread": "thread://?threads=1"}
