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


@pytest.mark.parametrize(("days", "weekdays"), [(range(1, 8), [6]), ([13, 14], [0, 5]), ([2, 20], range(7))])
def test_a_day_and_a_weekday_both_have_to_match(days, weekdays):
    start = datetime(2027, 1, 1, tzinfo=UTC)
    evenings = (start + timedelta(days=n, hours=22) for n in range(9999))
    meant = (at for at in evenings if at.day in days and at.isoweekday() % 7 in weekdays)
    ticks = CronSim(cron([[0], [22], days, range(1, 13), weekdays]), start)
    assert list(islice(ticks, 20)) == list(islice(meant, 20))
