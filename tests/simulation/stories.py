"""What happens in a simulation, as plain values that a seed draws and that print as sentences."""

import random
from dataclasses import dataclass, fields
from itertools import count

QUEUES = ("default", "mail", "tenant-1", "tenant-9")
GLOBS = (*QUEUES, "*", "tenant-*", "tenant-[!9]")
ATTEMPTS = 2
RETRY_WAIT = 3
LATER = 2
TIMEOUT = 25


def _unusual(value, *leave_out):
    """The fields that differ from their defaults."""
    return ", ".join(
        f"{field.name}={getattr(value, field.name)!r}"
        for field in fields(value)
        if field.name not in leave_out and getattr(value, field.name) != field.default
    )


@dataclass(frozen=True)
class Job:
    """A declaration. Its limit, its rate and its debounce all go by the call's key."""

    name: str
    queue: str = "default"
    limit: int | None = None
    discards: bool = False
    """Whether its limit has `on_conflict="discard"`."""
    shares_limit: bool = False
    """Whether its limit is in the one group."""
    rate_interval: float | None = None
    burst: int = 1
    debounce: float | None = None
    max_wait: float | None = None
    retries: bool = False
    timeout: bool = False
    keeps_result: bool = False

    def __str__(self):
        return f"{self.name}({_unusual(self, 'name')})"


@dataclass(frozen=True)
class Call:
    label: str
    job: str
    key: int = 0
    tenant: str = "acme"
    takes: float = 0.05
    does: str = "succeeds"
    """Or else: fails once, fails always, asks for later, times out once, hangs once."""
    wait: float | None = None
    expires: float | None = None
    priority: int | None = None

    def __str__(self):
        return f"{self.label} = {self.job}({_unusual(self, 'label', 'job')})"


@dataclass(frozen=True)
class Enqueue:
    at: float
    call: Call
    held: float = 0
    """The seconds between the call and its send, as in an outbox."""

    def __str__(self):
        return f"enqueue {self.call}" + (f", which is sent {self.held} s later" if self.held else "")


@dataclass(frozen=True)
class EnqueueFlow:
    """A chain of stages. A stage of several calls is a group."""

    at: float
    label: str
    stages: tuple[tuple[Call, ...], ...]
    allow_failure: bool = False

    @property
    def alert(self):
        """The flow's `on_failure`."""
        return Call(f"{self.label}-alert", "alert", tenant=self.stages[0][0].tenant)

    def tolerates(self, stage):
        return self.allow_failure and len(stage) > 1

    def __str__(self):
        stages = " then ".join(f"[{'; '.join(map(str, stage))}]" for stage in self.stages)
        return f"enqueue the flow {self.label}: {stages}" + (", with allow_failure" if self.allow_failure else "")


@dataclass(frozen=True)
class Command:
    """What an operator does: cancel, cancel all calls of, pause, resume, or retry the failed jobs."""

    at: float
    verb: str
    target: str = ""

    def __str__(self):
        return f"{self.verb} {self.target}".strip()


@dataclass(frozen=True)
class Deploy:
    """The workers are stopped and replaced, one by one, or all together with some time between."""

    at: float
    renames: bool = False
    downtime: float = 0

    def __str__(self):
        renames = ", which renames every job and keeps its alias" if self.renames else ""
        return f"deploy{renames}" + (f", with no worker for {self.downtime} s" if self.downtime else "")


@dataclass(frozen=True)
class Fault:
    """It strikes after so many further steps. A step is the moment before or after a request to the store or broker."""

    at: float
    what: str
    steps: int = 0
    lasts: float = 0
    queue: str = ""

    def __str__(self):
        return f"{self.what} {self.queue}".strip() + "".join(
            [f" for {self.lasts} s" if self.lasts else "", f", {self.steps} steps later" if self.steps else ""]
        )


KILL = "a process is killed"
STORE_DOWN = "the store is down"
STORE_SLOW = "the store is slow"
BROKER_DOWN = "the broker is down"
QUEUE_FULL = "the broker refuses sends to"
CONFIRM_LOST = "the confirmation of a send is lost"


@dataclass(frozen=True)
class Story:
    seed: int
    jobs: tuple[Job, ...]
    events: tuple[Enqueue | EnqueueFlow | Command | Deploy | Fault, ...]
    workers: int = 1
    slots: int = 2
    stock: bool = False
    """Whether the workers are a host's own, which take a paused queue's messages and count no crashes."""

    @property
    def flows(self):
        return [event for event in self.events if isinstance(event, EnqueueFlow)]

    @property
    def calls(self):
        calls = [event.call for event in self.events if isinstance(event, Enqueue)]
        for flow in self.flows:
            calls += [call for stage in flow.stages for call in stage]
            calls.append(flow.alert)
        return calls

    @property
    def makes_sense(self):
        """Shrinking may leave a call without its job, or a job that hangs without its timeout."""
        jobs = {job.name: job for job in (*self.jobs, Job("alert"))}
        for call in self.calls:
            if call.job not in jobs or (call.does in ("hangs once", "times out once") and not jobs[call.job].timeout):
                return False
        for flow in self.flows:
            if len({call.tenant for stage in flow.stages for call in stage}) > 1:
                return False
        named = [it.target for it in self.events if isinstance(it, Command) and it.verb == "cancel all calls of"]
        return all(name in jobs for name in named) and all(job.limit for job in self.jobs if job.discards)

    def __str__(self):
        used = {call.job for call in self.calls}
        lines = [f"{self.workers} x {'stock' if self.stock else 'unijob'} worker with {self.slots} slots"]
        lines += [f"job {job}" for job in self.jobs if job.name in used]
        lines += [f"{event.at:9.2f}  {event}" for event in self.events]
        return "\n".join(lines)


def draw(seed):
    return _Author(seed).story()


class _Author:
    """Each story leans towards a few features and faults, since those then meet more often than in an even mix."""

    def __init__(self, seed):
        self.seed, self.chance = seed, random.Random(seed)
        self.labels = count(1)
        # Without these, there is little for a fault to disturb.
        self.leaning = {topic: self.chance.random() < 0.7 for topic in ("limit", "long runs", "renames")}
        self.jobs = [self.job(name) for name in ("sync", "index", "export")[: self.chance.randint(1, 3)]]

    def maybe(self, topic, often=0.5):
        if topic not in self.leaning:
            self.leaning[topic] = self.chance.random() < 0.5
        return self.leaning[topic] and self.chance.random() < often

    def pick(self, topic, choices, otherwise=None, often=0.5):
        return self.chance.choice(choices) if self.maybe(topic, often) else otherwise

    def job(self, name):
        debounce = self.pick("debounce", [1, 4])
        limit = self.pick("limit", [1, 1, 2], often=0.9)
        shares_limit = bool(limit) and self.maybe("group")
        rate_interval = self.pick("rate", [0.2, 1, 4], often=0.7)
        return Job(
            name,
            queue=self.pick("queues", QUEUES, "default", often=0.8),
            limit=1 if shares_limit else limit,
            discards=bool(limit) and not (debounce or shares_limit) and self.maybe("discard", 0.8),
            shares_limit=shares_limit,
            rate_interval=rate_interval,
            burst=self.pick("burst", [3], 1) if rate_interval else 1,
            debounce=debounce,
            max_wait=self.pick("max_wait", [6]) if debounce else None,
            retries=self.maybe("retries", 0.8),
            timeout=self.maybe("timeouts"),
            keeps_result=self.maybe("results", 0.7),
        )

    def call(self, jobs, tenant):
        job = self.chance.choice(jobs)
        troubles = ["fails once", "fails once", "fails always", "asks for later"]
        if job.timeout:
            troubles += ["times out once", "hangs once"]
        return Call(
            f"c{next(self.labels)}",
            job.name,
            key=self.pick("keys", [1], 0, often=0.3),
            tenant=tenant,
            takes=self.pick("long runs", [1, 3, 3, 20], 0.05),
            does=self.pick("troubles", troubles, "succeeds", often=0.35),
            wait=self.pick("delays", [1, 5, 20], often=0.3),
            expires=self.pick("expiry", [2, 6, 15], often=0.4),
            priority=self.pick("priorities", [0, 9]),
        )

    def sending(self, at):
        tenant = self.pick("tenants", ["globex"], "acme", often=0.4)
        members = [job for job in self.jobs if not job.debounce]
        if not (members and self.maybe("flows", 0.3)):
            return Enqueue(at, self.call(self.jobs, tenant), held=self.pick("outbox", [0.5, 8], 0, often=0.2))
        sizes = [self.chance.choice([1, 1, 2, 3]) for _ in range(self.chance.randint(2, 3))]
        stages = tuple(tuple(self.call(members, tenant) for _ in range(size)) for size in sizes)
        return EnqueueFlow(at, f"f{next(self.labels)}", stages, allow_failure=self.maybe("allow_failure"))

    def near(self, event):
        return round(max(event.at + self.chance.choice([-3, 0, 0, 0.02, 0.5, 2, 6]), 0), 2)

    def commands(self, sending):
        at = self.near(sending)
        if isinstance(sending, Enqueue):
            labels = [sending.call.label]
        else:
            labels = [sending.label, self.chance.choice(sending.stages[0]).label]
        if self.maybe("cancels", 0.25):
            yield Command(max(at, round(sending.at + 0.1, 2)), "cancel", self.chance.choice(labels))
        if self.maybe("cancels by name", 0.04):
            yield Command(at, "cancel all calls of", self.chance.choice(self.jobs).name)
        if self.maybe("pauses", 0.15):
            glob = self.chance.choice([*GLOBS, *(job.queue for job in self.jobs * 3)])
            yield Command(at, "pause", glob)
            yield Command(round(at + self.chance.choice([1, 5, 25]), 2), "resume", self.pick("globs", GLOBS, glob))
        if self.maybe("troubles", 0.1):
            yield Command(at + 8, "retry the failed jobs")
        if self.maybe("deploys", 0.15):
            yield Deploy(at, renames=self.maybe("renames", 0.9), downtime=self.pick("downtime", [7200, 200_000], 0))

    def faults(self, sending):
        for what, often, lengths in [
            (KILL, 0.2, [0]),
            (STORE_DOWN, 0.2, [0.5, 4, 20]),
            (STORE_SLOW, 0.04, [10]),
            (BROKER_DOWN, 0.05, [0.5, 4, 20]),
            (QUEUE_FULL, 0.15, [4, 20]),
            (CONFIRM_LOST, 0.06, [0]),
        ]:
            if self.maybe(what, often):
                queue = self.chance.choice(self.jobs).queue if what == QUEUE_FULL else ""
                steps = self.chance.choice([0, self.chance.randint(1, 20), self.chance.randint(1, 80)])
                yield Fault(self.near(sending), what, steps, self.chance.choice(lengths), queue)

    def story(self):
        events, at = [], 1.0
        healthy = self.chance.random() < 0.3
        for _ in range(self.chance.randint(4, 14)):
            at = round(at + self.chance.choice([0.01, 0.01, 0.3, 1.5, 5]), 2)
            sending = self.sending(at)
            events += [sending, *self.commands(sending)]
            if not healthy:
                events += self.faults(sending)
        return Story(
            self.seed,
            tuple(self.jobs),
            tuple(sorted(events, key=lambda event: event.at)),
            workers=self.chance.randint(1, 2),
            slots=self.chance.randint(1, 3),
            stock=self.chance.random() < 0.5,
        )
