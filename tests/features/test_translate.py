import re
import sys
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from cronsim import CronSim

from unijob._admin.translate import cron

HOSTS = {
    "celery": """
import celery, unijob, unijob_celery
from celery.schedules import crontab

app = celery.Celery(broker="memory://")
app.conf.update(task_always_eager=False, timezone="Europe/Berlin", task_routes={"shop.send*": {"queue": "mail"}})
app.conf.beat_schedule = {
    "monthly": {"task": "shop.send", "args": [7], "schedule": crontab(0, 22, day_of_month="1-7", day_of_week="sat")},
    "often": {"task": "shop.send", "kwargs": {"order": 8}, "schedule": 30},
    "odd": {"task": "shop.send", "args": [9], "schedule": crontab(0, 0, day_of_month="13", day_of_week="fri")},
}
unijob.configure(unijob_celery.CeleryAdapter(app, adopt=True), store="sqlite:///store.db")

@celery.shared_task(bind=True, rate_limit="100/m", soft_time_limit=20, expires=600, priority=3, autoretry_for=[OSError],
                    max_retries=2, retry_backoff=3)
def send(self, order):
    print("ran", order)
    raise OSError
""",
    "dramatiq": """
import dramatiq, unijob, unijob_dramatiq
from dramatiq.brokers.stub import StubBroker

dramatiq.set_broker(broker := StubBroker())
unijob.configure(unijob_dramatiq.DramatiqAdapter(broker, adopt=True), store="sqlite:///store.db")

@dramatiq.actor(queue_name="mail", time_limit=20_000, max_age=600_000, max_retries=2, throws=(KeyError,))
def send(order):
    print("ran", order)
    raise OSError
""",
    "huey": """
import huey, unijob, unijob_huey

app = huey.SqliteHuey(filename="huey.db")
unijob.configure(unijob_huey.HueyAdapter(app, adopt=True))

@app.task(retries=2, retry_delay=3, timeout=20, expires=600, priority=2)
def send(order):
    print("ran", order)
    raise OSError

@app.periodic_task(huey.crontab(minute="0", hour="22", day="1-7", day_of_week="6"))
def monthly(): ...
""",
}
TRIES_IT = """
import printed, unijob.testing
with unijob.testing.JobQueue() as queue:
    sent = printed.send.enqueue(1)
    print(sent.timeout.seconds, (sent.expires_at - sent.enqueued_at).seconds, sent.queue, sent.priority)
    queue.drain(advance=3600, raise_errors=False)
"""


@pytest.mark.parametrize("host", HOSTS)
def test_its_output_runs_as_printed_and_check_wants_every_option(make_site, host):
    site = make_site("inline", app="shop")
    alone = {"UNIJOB_APP": "", "UNIJOB_URL": ""}
    (site.folder / "shop.py").write_text(HOSTS[host])
    (site.folder / "printed.py").write_text(printed := site.command("translate", "-A", "shop", **alone).stdout)
    program = site.launch([sys.executable, "-c", TRIES_IT], **alone)

    route = {"celery": "mail 3", "dramatiq": "mail 5", "huey": "default 3"}[host]
    assert program.wait() == 0, printed + program.log
    assert program.log.splitlines() == [f"20 600 {route}", *["ran 1"] * 3]
    if host == "celery":
        assert "rate=unijob.Rate(100, per=60)" in printed
        assert "for each worker" in printed
        assert "Not translated: the schedule odd" in printed
    if host != "dramatiq":
        zone = "Europe/Berlin" if host == "celery" else "UTC"
        assert f"0 22 */31,1-7 * 6 ({zone})" in site.command("schedules", "-A", "printed", **alone).stdout

    assert f"from shop import {'broker' if host == 'dramatiq' else 'app'}" in printed  # for the worker's command
    site.command("check", "-A", "printed", **alone)
    (site.folder / "printed.py").write_text(printed.replace("expires=600,", "").replace("rate=", "# rate="))
    said = site.command("check", "-A", "printed", code=1, **alone).stdout
    assert ("Give it expires=600" in said, "rate_limit" in said) == (True, host == "celery")


WITH_BEHAVIOUR = {
    "celery": """
import functools, celery, unijob, unijob_celery
from celery import signals

app = celery.Celery(broker="memory://")
app.conf.beat_schedule = {
    "often": {"task": "shop.plain", "schedule": 30, "options": {"headers": {"a": 1}, "queue": "celery"}}
}
unijob.configure(unijob_celery.CeleryAdapter(app, adopt=True), store="sqlite:///store.db")

class Export(celery.Task):
    def on_success(self, *arguments): ...

class Settings(celery.Task):
    max_retries = 7

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

def give_up_for_now():
    raise celery.current_task.retry()

@app.task(base=Export)
def export(): ...

@app.task(bind=True, autoretry_for=[OSError])
@logged
def webhook(self):
    raise self.retry()

@app.task
def by_a_helper():
    give_up_for_now()

@app.task
def watched(): ...

@app.task(base=Settings, expires=60)
def plain(): ...

@app.task(expires=60)
def simple(): ...

@signals.task_failure.connect(sender=app.tasks["shop.watched"])
def alert(**signal): ...
""",
    "huey": """
import huey, unijob, unijob_huey

app = huey.SqliteHuey(filename="huey.db")
unijob.configure(unijob_huey.HueyAdapter(app, adopt=True))

@app.signal(huey.signals.SIGNAL_ERROR)
def alert(signal, task, error): ...

@app.task(context=True)
def export(task): ...

@app.task()
def plain(): ...
""",
    "dramatiq": """
import dramatiq, unijob, unijob_dramatiq
from dramatiq.brokers.stub import StubBroker

class Audit(dramatiq.Middleware):
    def after_process_message(self, broker, message, **outcome): ...

dramatiq.set_broker(broker := StubBroker())
broker.add_middleware(Audit())
unijob.configure(unijob_dramatiq.DramatiqAdapter(broker, adopt=True), store="sqlite:///store.db")

@dramatiq.actor(retry_when=lambda retries, error: True)
def picky(): ...
""",
    "task_cls": """
import celery, unijob, unijob_celery

class InATransaction(celery.Task):
    def __call__(self, *args, **kwargs): ...

app = celery.Celery(broker="memory://", task_cls=InATransaction)
app.conf.task_annotations = {"shop.annotated": {"on_failure": lambda *arguments: None}}
unijob.configure(unijob_celery.CeleryAdapter(app, adopt=True), store="sqlite:///store.db")

@celery.shared_task
def plain(): ...

@celery.shared_task
def annotated(): ...
""",
}


def make_shop(make_site, host):
    site = make_site("inline", app="shop")
    (site.folder / "shop.py").write_text(WITH_BEHAVIOUR[host])

    def command(*arguments, jobs="", code=0):
        (site.folder / "jobs.py").write_text(f"import shop, unijob\n{jobs}")
        return site.command(*arguments, "-A", "jobs", code=code, UNIJOB_APP="", UNIJOB_URL="").stdout

    return command


def in_one_line(printed):
    return printed.replace("\n# ", " ")


def test_a_celery_task_that_is_more_than_its_function_is_not_wrapped_and_fails_check(make_site):
    command = make_shop(make_site, "celery")
    printed = in_one_line(command("translate"))
    assert re.findall(r"(\w+) = unijob.job", printed) == ["plain", "simple"]
    assert "shop.export. A job would differ, since it has on_success from shop.Export" in printed
    assert "shop.webhook. A job would differ, since it is bound" in printed
    assert "shop.by_a_helper, shop.webhook. A job would differ, since it calls .retry()" in printed
    assert "shop.watched. A job would differ, since shop.alert handles its task_failure" in printed
    assert printed.count("no longer covers retries") == 1
    assert printed.count("runs again if its worker is killed") == 1
    assert "left out: headers. An interval" in printed

    wrappers = """
export = unijob.job(shop.export.run, name="shop.export")
webhook = unijob.job(shop.webhook.run, name="shop.webhook", retry=unijob.Retry())
@unijob.around_perform
def for_all_jobs(run):
    yield
"""
    said = command("check", jobs=wrappers, code=1)
    assert "shop.export: the task that it adopts does more than the job, since it has on_success" in said
    assert "shop.webhook: the task that it adopts does more than the job, since it calls .retry()" in said

    taken_over = """
export = unijob.job(shop.export.run, name="shop.export")
@export.around_perform
def finish(run):
    yield
@unijob.job(name="shop.webhook", retry=unijob.Retry(attempts=6))
def webhook(): ...
"""
    command("check", jobs=taken_over)


def test_hueys_context_and_signals_stand_in_the_way_until_they_are_taken_over(make_site):
    command = make_shop(make_site, "huey")
    printed = in_one_line(command("translate"))
    assert "unijob.job(\n" not in printed
    assert "shop.export, shop.plain. A job would differ, since shop.alert handles its 'error' signal" in printed

    printed = in_one_line(command("translate", jobs="@unijob.on_failure\ndef alert(run, error): ..."))
    assert re.findall(r"(\w+) = unijob.job", printed) == ["plain"]
    assert "shop.export. A job would differ, since it has context=True" in printed


def test_dramatiqs_options_and_own_middleware_stand_in_the_way(make_site):
    printed = in_one_line(make_shop(make_site, "dramatiq")("translate"))
    assert "picky. A job would differ, since it has retry_when" in printed
    assert "picky. A job would differ, since shop.Audit handles its after_process_message" in printed
    assert printed.count("Not translated") == 2


def test_one_hook_for_all_jobs_takes_over_from_task_cls(make_site):
    command = make_shop(make_site, "task_cls")
    assert "since it has __call__ from shop.InATransaction" in in_one_line(command("translate"))
    printed = in_one_line(command("translate", jobs="@unijob.around_perform\ndef atomic(run):\n    yield"))
    assert re.findall(r"(\w+) = unijob.job", printed) == ["plain"]
    assert "shop.annotated. A job would differ, since it has on_failure of its own" in printed


@pytest.mark.parametrize(("days", "weekdays"), [(range(1, 8), [6]), ([13, 14], [0, 5]), ([2, 20], range(7))])
def test_a_day_and_a_weekday_both_have_to_match(days, weekdays):
    start = datetime(2027, 1, 1, tzinfo=UTC)
    evenings = (start + timedelta(days=n, hours=22) for n in range(9999))
    meant = (at for at in evenings if at.day in days and at.isoweekday() % 7 in weekdays)
    ticks = CronSim(cron([[0], [22], days, range(1, 13), weekdays]), start)
    assert list(islice(ticks, 20)) == list(islice(meant, 20))
