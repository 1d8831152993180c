"""Playing a story: the application, its workers, its operators and the faults, on unijob's real code."""

import logging
import math
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import unijob
from simulation import invariants, stories
from simulation.history import Discard, History, Life, Order, Run
from simulation.scheduler import Process, Thread, scheduler
from simulation.services import SLOW, Broker, SimulatedAdapter, StoreClient, StoreServer, travel
from simulation.stories import QUEUES, Command, Deploy, Enqueue, EnqueueFlow, Fault, Job
from unijob._admin import failed
from unijob._admin.cancel import cancel_all
from unijob._config.settings import settings
from unijob._enqueue.enqueue import admit, send
from unijob._execute.answer import JobFailed, NotSettled
from unijob._middleware import Role, installed, start_in_worker
from unijob._runtime import runtime
from unijob.adapter import deliver, report_death, start_background
from unijob.errors import BrokerError, StoreError
from unijob.store import factory

tenant = ContextVar("tenant")

_PATIENCE = 900  # for all jobs to end, once nothing is wrong any more
_LINGER = 20  # longer than a lease, so that a job which is going to come twice does
_RESULTS_KEPT = 30 * 86_400
_YEAR = 366 * 86_400

# These records and maps last, but do not grow with the jobs.
_BOOKKEEPING = ("format", "pauses:", "cancels:", "held:counts", "held:workers")


def play(story):
    """This changes the process for good, so call it in one that ends afterwards."""
    scheduler.chance.seed(story.seed)
    world = World(story)
    scheduler.run(Thread(target=world.direct, process=Process("", dict(runtime))))
    return world.history


class World:
    def __init__(self, story):
        self.story = story
        self.jobs = {job.name: job for job in (*story.jobs, Job("alert"))}
        self.history = History({call.label: Life(call, self.jobs[call.job]) for call in story.calls})
        for flow in story.flows:
            for stage in flow.stages:
                for call in stage:
                    self.history.lives[call.label].flow = flow
        self.broker = Broker(self.history, self.step)
        self.store = StoreServer(self.step)
        self.flow_ids = {}
        self.processes = []
        self.workers = {}
        self.started = Counter()
        self.web = None
        self.renamed = self.closed = False
        self.armed = []
        """The faults that wait for their step, each with the steps that are left."""
        self.activities = []
        self.main_threads = []
        with runtime.isolated():
            self.pristine = dict(runtime)
        scheduler.on_error = self.note_error
        factory.from_url = lambda url, prefix: StoreClient(self.store)
        logging.getLogger("unijob").addHandler(_Log(self.history))

    # The story

    def direct(self):
        self.director = scheduler.process
        self.open()
        skipped = 0
        for event in self.story.events:
            time.sleep(max(event.at + skipped - scheduler.now, 0))
            self.history.note(f"* {event}")
            began = scheduler.now
            self.happen(event)
            skipped += scheduler.now - began
        self.recover()
        if self.settle():
            self.clear_up()

    def happen(self, event):
        match event:
            case Enqueue():
                self.act(self.web, partial(self.enqueue, event))
            case EnqueueFlow():
                self.act(self.web, partial(self.enqueue_flow, event))
            case Command():
                self.act(self.process("operator"), partial(self.command, event))
            case Fault() if event.steps:
                self.armed.append([event, event.steps])
            case Fault():
                self.strike(event, scheduler.chance.choice(list(self.workers.values())))
            case Deploy():
                self.deploy(event)

    def recover(self):
        """End all that holds jobs back."""
        for activity in self.activities:
            while activity.is_alive():
                time.sleep(0.5)
        time.sleep(5)
        self.armed.clear()
        self.broker.confirms_to_lose = 0
        faults_end = [self.store.down_until, self.store.slow_until, self.broker.down_until]
        time.sleep(max(*faults_end, *self.broker.full_until.values(), scheduler.now) - scheduler.now)
        if any(order.verb == "pause" for order in self.history.orders):
            self.history.note("* resume *")
            self.operate(partial(self.command, Command(0, "resume", "*")))

    def settle(self):
        """Wait until all jobs have ended, and discard those that are parked. Returns whether that came to pass."""
        give_up = scheduler.now + _PATIENCE
        while scheduler.now < give_up:
            time.sleep(2)
            if any(message.life for message in self.broker.messages):
                continue
            if self.broker.parked:
                self.history.note("* discard the failed jobs")
                self.operate(lambda: failed.discard(settings().adapter, failed.Selection(), failed.Removal()))
            elif not any(invariants.every_accepted_job_ends(self.story, self.history)):
                time.sleep(_LINGER)
                if not (self.broker.parked or any(message.life for message in self.broker.messages)):
                    self.operate(self.read_results)
                    return True
        self.history.leftovers += [f"{message.name} is still on the broker" for message in self.broker.messages]
        return False

    def clear_up(self):
        """Let a year pass, use the application again, and see what the store and the broker still hold."""
        if not self.history.faults:
            for name in self.store.contents():
                if name.startswith("held:flow"):
                    self.history.leftovers.append(f"{name} is in the store after all flows have ended")
        self.history.note("* a year passes")
        self.close(_YEAR)
        self.operate(self.tidying_flow)
        time.sleep(6)
        self.close(3 * 86_400)
        time.sleep(6)
        self.close(86_400, for_good=True)
        self.history.leftovers += [f"{message.name} is still on the broker" for message in self.broker.messages]
        ids = [life.id for life in self.history.lives.values() if life.id] + list(self.flow_ids.values())
        for name, values in self.store.contents().items():
            if not name.startswith(_BOOKKEEPING) or any(id.encode() in value for id in ids for value in values):
                self.history.leftovers.append(f"{name} is in the store a year later: {values[0][:200]!r}")

    def tidying_flow(self):
        """Some things are swept only when the next of their kind comes."""
        tenant.set("acme")
        unijob.group([]).enqueue()

    def read_results(self):
        for life in self.history.lives.values():
            if life.job.keeps_result and life.id:
                life.result = unijob.result(life.id).state
        for label, id in self.flow_ids.items():
            self.history.flow_results[label] = unijob.result(id).state

    # Processes

    def process(self, name):
        """Start a process, which loads the application as it is deployed now."""
        process = Process(name, self.pristine)
        with scheduler.inside(process):
            with runtime.isolated():
                own_copy = dict(runtime)
            runtime.update(own_copy)
            installed()[:] = [type(middleware)() for middleware in installed()]
            process.jobs = self.application()
        self.processes.append(process)
        return process

    def application(self):
        unijob.configure(SimulatedAdapter(self.broker, stock=self.story.stock), store="simulated://", queues=QUEUES)
        unijob.carry(tenant, required=True)
        unijob.subscribe(self.hear)
        return {name: self.declare(job) for name, job in self.jobs.items()}

    def declare(self, job):
        def perform(label: str, key: int, previous: Any = None) -> str:
            return self.perform(self.history.lives[label], previous)

        def by_key(label, key, previous=None):
            return key

        options = {"name": job.name, "queue": job.queue}
        if self.renamed:
            options |= {"name": f"new.{job.name}", "aliases": [job.name]}
        if job.limit:
            group = "shared" if job.shares_limit else None
            on_conflict = "discard" if job.discards else "wait"
            options["limit"] = unijob.Limit(job.limit, key=by_key, group=group, on_conflict=on_conflict)
        if job.rate_interval:
            options["rate"] = unijob.Rate(1, per=job.rate_interval, key=by_key, burst=job.burst)
        if job.debounce:
            options["debounce"] = unijob.Debounce(job.debounce, key=by_key, max_wait=job.max_wait)
        if job.retries:
            errors = (ValueError, unijob.JobTimeout)
            options["retry"] = unijob.Retry(on=errors, attempts=stories.ATTEMPTS, wait=stories.RETRY_WAIT)
        if job.timeout:
            options["timeout"] = stories.TIMEOUT
        if job.keeps_result:
            options["keep_result"] = _RESULTS_KEPT
        return unijob.job(**options)(perform)

    def act(self, process, action):
        def acting():
            scheduler.thread.busy_since = scheduler.now
            action()

        thread = Thread(target=acting, process=process)
        self.activities.append(thread)
        thread.start()
        return thread

    def operate(self, action):
        self.act(self.process("operator"), action).join()

    def note_error(self, error):
        self.history.note(f"raises {error!r}")
        self.history.errors.append("".join(traceback.format_exception(error, limit=-6)))

    # The application

    def perform(self, life, previous):
        run = Run(scheduler.now, unijob.current().queue, tenant.get(None), previous, scheduler.process)
        does = life.call.does
        if does != "fails always" and any(earlier.how != "cut off" or does == "hangs once" for earlier in life.runs):
            does = "succeeds"
        life.runs.append(run)
        self.history.note(f"STARTS {life}")
        run.how = "failed"
        try:
            if does == "hangs once":
                with suppress(unijob.JobTimeout):
                    time.sleep(3600)
            time.sleep(3600 if does in ("hangs once", "times out once") else life.call.takes)
            if does == "asks for later":
                run.how = "postponed"
                raise unijob.Later(stories.LATER)
            if does != "succeeds":
                raise ValueError("as the story has it")
            run.how = "succeeded"
            return life.call.label
        except unijob.JobCancelled:
            run.how = "cancelled"
            raise
        finally:
            run.ended = scheduler.now
            self.history.note(f"ENDS {life}: {run.how}")

    def hear(self, event):
        life = self.broker.life_of(event.envelope)
        if life and event.name in ("blocked", "postponed", "interrupted", "discarded", "cancelled"):
            self.history.note(f"says that {life} is {event.name}" + (f": {event.error}" if event.error else ""))
            if event.name == "discarded":
                expired = event.error is not None and event.error.type == "JobExpired"
                if life.flow and life.cut_offs and not life.runs and scheduler.now > life.expires:
                    expired = True  # its worker was killed once the flow had heard that, so this event gives no reason
                life.discards.append(Discard(scheduler.thread.busy_since or scheduler.now, scheduler.now, expired))

    def prepare(self, call, *previous):
        given = {"wait": call.wait, "expires": call.expires, "priority": call.priority}
        job = scheduler.process.jobs[call.job].using(**{name: it for name, it in given.items() if it is not None})
        self.history.lives[call.label].called = scheduler.now
        if self.jobs[call.job].discards:  # it needs its key as it is sent, and so refuses `unijob.PREVIOUS`
            previous = ()
        return job.prepare(call.label, call.key, *previous)

    def enqueue(self, event):
        life = self.history.lives[event.call.label]
        tenant.set(event.call.tenant)
        job = admit(self.prepare(event.call))
        life.id = job.envelope.id
        time.sleep(event.held)
        try:
            life.answer = "accepted" if send(job.adapter, [job.envelope]) else "dropped"
        except unijob.EnqueueError:
            life.answer = "refused"
        life.answered = scheduler.now
        self.history.note(f"is told that {life} is {life.answer}")

    def enqueue_flow(self, flow):
        tenant.set(flow.alert.tenant)
        stages, previous = [], ()
        for stage in flow.stages:
            members = [self.prepare(call, *previous) for call in stage]
            stages.append(members[0] if len(stage) == 1 else unijob.group(members, allow_failure=flow.allow_failure))
            previous = () if flow.tolerates(stage) else (unijob.PREVIOUS,)
        try:
            sent = unijob.chain(*stages).enqueue(on_failure=self.prepare(flow.alert), keep_result=_RESULTS_KEPT)
            self.flow_ids[flow.label] = sent.id
            answer = "accepted"
        except (unijob.EnqueueError, StoreError):
            answer = "refused"
        self.history.flow_answers[flow.label] = answer
        self.history.note(f"is told that {flow.label} is {answer}")

    def command(self, command):
        life = self.history.lives.get(command.target)
        id = life.id if life else self.flow_ids.get(command.target)
        if command.verb == "cancel" and not id:
            self.history.note("has no id to cancel")
            return
        order = Order(command.verb, command.target, scheduler.now)
        self.history.orders.append(order)
        try:
            if command.verb == "cancel":
                unijob.cancel(id)
            elif command.verb == "cancel all calls of":
                cancel_all([], scheduler.process.jobs[command.target].name)
            elif command.verb == "pause":
                unijob.pause(command.target)
            elif command.verb == "resume":
                unijob.resume(command.target)
            else:
                failed.retry(settings().adapter, failed.Selection(), failed.Removal())
            order.done = scheduler.now
            self.history.note(f"has done: {command}")
        except (StoreError, BrokerError, unijob.ConfigurationError) as error:
            self.history.note(f"could not {command}: {error}")
        order.over = scheduler.now

    # Workers

    def open(self):
        self.closed = False
        self.web = self.process("web")
        for number in range(self.story.workers):
            self.start_worker(number)

    def close(self, seconds, *, for_good=False):
        self.closed = True
        for worker in self.workers.values():
            self.stop_worker(worker)
        while any(thread.is_alive() for thread in (*self.activities, *self.main_threads)):
            time.sleep(0.5)
        for process in self.processes:
            process.alive = False  # or its threads would poll all through the night
        time.sleep(seconds)
        if not for_good:
            self.open()

    def deploy(self, deploy):
        self.renamed = self.renamed or deploy.renames
        if deploy.downtime:
            began = scheduler.now
            self.close(deploy.downtime)
            self.history.downtimes.append((began, scheduler.now))
            return
        self.web = self.process("web")
        for number in range(self.story.workers):
            self.later(3 * number, partial(self.replace_worker, number))

    def later(self, seconds, action):
        def wait_and_act():
            time.sleep(seconds)
            if not self.closed:
                action()

        thread = Thread(target=wait_and_act, process=self.director)
        self.activities.append(thread)
        thread.start()

    def replace_worker(self, number):
        self.stop_worker(self.workers[number])
        self.start_worker(number)

    def start_worker(self, number, deaths=()):
        worker = self.process(f"worker {number}{chr(ord('a') + self.started[number] % 26)}")
        self.started[number] += 1
        self.workers[number] = worker
        worker.number, worker.stopping = number, False
        for message, _ in deaths:
            message.holder = worker
        worker.main = Thread(target=self.work, args=[worker, deaths], process=worker)
        self.main_threads.append(worker.main)
        worker.main.start()

    def stop_worker(self, worker):
        worker.stopping = True
        self.broker.announce()

    def work(self, worker, deaths):
        adapter = settings().adapter
        self.history.note("is up")
        with start_background(adapter) if self.story.stock else start_in_worker(Role(adapter)):
            slots = [threading.Thread(target=self.serve, args=[worker]) for _ in range(self.story.slots)]
            for message, timed_out in deaths:
                report = partial(report_death, adapter, message.payload, message.queue, timed_out=timed_out)
                slots.append(threading.Thread(target=self.answer, args=[message, report]))
            for slot in slots:
                slot.start()
            for slot in slots:
                slot.join()
        self.history.note("has stopped")
        scheduler.kill(worker)

    def serve(self, worker):
        while not worker.stopping:
            queues = QUEUES
            if not self.story.stock:
                for middleware in installed():
                    queues = middleware.unpaused(queues)
            message = self.broker.take(queues, patience=60 if len(queues) == len(QUEUES) else 0.5)
            if message:
                options = {
                    "crashes": message.crashes,
                    "stopping": lambda: worker.stopping,
                    "watchdog": partial(self.watchdog, message),
                }
                self.answer(message, partial(deliver, settings().adapter, message.payload, message.queue, **options))

    def answer(self, message, settle):
        scheduler.thread.busy_since = scheduler.now
        self.history.note(f"takes {message.name}")
        travel()
        try:
            with suppress(JobFailed):
                settle()
        except NotSettled as error:
            self.history.note(f"gives {message.name} back: {error}")
            if message.life:
                message.life.cut_offs.append(scheduler.now)
            self.broker.give_back(message, after=0)
        else:
            while message in self.broker.messages:
                try:
                    self.broker.request(partial(self.broker.messages.remove, message))
                except BrokerError:
                    time.sleep(1)
        scheduler.thread.busy_since = None

    @contextmanager
    def watchdog(self, message, seconds):
        """As on Celery's prefork pool: the process is killed, and another reports how its job has ended."""
        worker, over = scheduler.process, threading.Event()

        def watch():
            if not over.wait(seconds):
                self.kill(worker, timed_out=message)

        threading.Thread(target=watch).start()
        try:
            yield
        finally:
            over.set()

    # Faults

    def step(self):
        for countdown in self.armed:
            countdown[1] -= 1
        for fault, left in list(self.armed):
            if left <= 0:
                self.armed.remove([fault, left])
                self.history.note(f"* now {fault.what} {fault.queue}")
                self.strike(fault, scheduler.process)

    def strike(self, fault, process):
        self.history.faults.append(scheduler.now)
        until = scheduler.now + fault.lasts
        if fault.what == stories.KILL:
            self.kill(process)
        elif fault.what == stories.STORE_DOWN:
            self.store.down_until = max(self.store.down_until, until)
            self.history.store_troubles.append((scheduler.now, until))
        elif fault.what == stories.STORE_SLOW:
            self.store.slow_until = max(self.store.slow_until, until)
            self.history.store_troubles.append((scheduler.now, until + SLOW))
        elif fault.what == stories.BROKER_DOWN:
            self.broker.down_until = max(self.broker.down_until, until)
        elif fault.what == stories.QUEUE_FULL:
            self.broker.full_until[fault.queue] = until
        else:
            self.broker.confirms_to_lose += 1

    def kill(self, process, timed_out=None):
        if not process.alive:
            return
        now = scheduler.now
        self.history.note(f"* {process.name} dies")
        self.history.faults.append(now)
        for life in self.history.lives.values():
            for run in life.runs:
                if run.process is process and run.ended == math.inf:
                    run.ended, run.how = now, "cut off"
        for thread, life, sent in self.broker.sends:
            # It may not have noted yet that this one is sent.
            since = now - 5 if thread.busy_since is None else thread.busy_since
            if thread.process is process and not thread.ended and sent >= since:
                life.cut_offs.append(now)
        deaths = []
        for message in [message for message in self.broker.messages if message.holder is process]:
            if message.life:
                message.life.cut_offs.append(now)
            if message is timed_out and not process.stopping:
                deaths.append((message, True))
            elif self.story.stock:
                self.broker.give_back(message, after=3)
            else:
                message.crashes += 1
                self.broker.give_back(message, after=21)
        if process is self.web:
            self.web = self.process("web")
        elif process in self.workers.values() and not process.stopping:
            self.start_worker(process.number, deaths)
        scheduler.kill(process)


class _Log(logging.Handler):
    def __init__(self, history):
        super().__init__(logging.WARNING)
        self._history = history

    def emit(self, record):
        self._history.note(f"logs: {record.getMessage().splitlines()[0][:150]}")
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, BrokerError | StoreError):
            self._history.errors.append("".join(traceback.format_exception(error, limit=-6)))
