"""The dashboard and the commands when much has gone wrong."""

import re
import threading
import tracemalloc
from datetime import UTC, datetime, timedelta

import amqp
import pytest

import unijob
from features import jobs as featured_jobs
from operating.jobs import succeeds_at
from operating.visiting import HERE, client, fail, form_of, link_of, press, text_of
from support import raw
from unijob._admin import failed, status, tally
from unijob._admin.problems import problems
from unijob._dashboard import readings, receipts
from unijob._dashboard.standalone import with_token
from unijob._features.base import control_message
from unijob._features.gates.agenda import SWEEP
from unijob._features.heartbeats.records import Beat
from unijob.adapter import Parked
from unijob_contract import jobs


@pytest.fixture
def site(make_site, own_hooks):
    return make_site("huey+sqlite", app="operating.jobs")


@pytest.mark.parametrize("name", ["rq+redis", "celery+amqp", "attached-huey+sqlite", "attached-celery+sqs"])
def test_groups_filters_pages_and_actions_cover_the_whole_failed_set(make_site, server, name, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(failed, "PAGE", 4)
    monkeypatch.setattr(tally, "LISTED", 5)
    site = make_site(name)
    if name.endswith("sqs"):
        site.configure(store=server("postgresql").url, queue_prefix=site.prefix)
    many, few = fail(site.adapter, jobs.note, "ConnectionError", 12), fail(site.adapter, jobs.fails, "KeyError", 6)
    visitor = client()

    large, small = f"{jobs.note.name} 12 ConnectionError: number 11", f"{jobs.fails.name} 6 KeyError: number 5"
    groups = visitor.get("/jobs/failed")
    assert re.search(f"18 jobs.*{large}.*{small}", text_of(groups))
    for query in ("name=NoT", "error=connection&queue=DEFA", "name=*.NOTE"):
        filtered = text_of(visitor.get(f"/jobs/failed?{query}"))
        assert large in filtered
        assert small not in filtered
    assert "Discard" not in text_of(visitor.get("/jobs/failed?name=nothing"))

    listed, address = [], link_of(groups, jobs.note.name)
    while address:
        page = visitor.get(address)
        listed += re.findall(r'class="id" href="/job\?id=(\w+)', page.text)
        address = link_of(page, "Older")
    assert listed == many[::-1]
    assert "KeyError: number 4" in text_of(visitor.get(f"/job?id={few[4]}"))
    unknown = text_of(visitor.get("/job?id=nope123"))
    assert ("cannot show waiting jobs" in unknown) == name.endswith(("amqp", "sqs"))

    asked = press(visitor, groups, f"Discard all {jobs.note.name}")
    assert f"Discard 12 failed jobs named {jobs.note.name} with ConnectionError?" in text_of(asked)
    later = fail(site.adapter, jobs.note, "ConnectionError")
    for _ in range(2):
        assert "Discarded 12 jobs." in text_of(press(visitor, asked, "Discard 12 jobs"))
    assert sorted(each.id for each in site.parked()) == few + later
    assert "Discarded" not in text_of(visitor.get("/jobs/failed"))
    assert "already confirmed Discarded 12 jobs." in text_of(visitor.get(asked.request.url))


def test_on_rabbitmq_no_reader_hides_failed_jobs_from_the_next(make_site):
    site = make_site("celery+amqp")
    fail(site.adapter, jobs.note, "ConnectionError")
    [record] = site.parked()
    with site.adapter.pool.acquire() as connection:
        connection.publish([(site.adapter.topology.failed("default"), amqp.Message(record.dumps()))] * 1499)
    assert [(len(site.parked()), site.counts().failed) for _ in range(2)] == [(1500, 1500)] * 2

    counted = []

    def count_meanwhile(parked):
        counted.append(status.standing(site.adapter))
        raise KeyError

    with pytest.raises(KeyError):
        site.adapter.sweep_parked(count_meanwhile)
    assert counted[0].queues["default"].failed is None
    assert counted[0].drained is None
    [problem] = problems({"default": site.adapter}, {"default": counted[0]}, None)
    assert "cannot be counted now" in problem.text
    reader = threading.Thread(target=site.parked)
    reader.start()
    failed.discard(site.adapter, failed.Selection(), removal := failed.Removal())
    reader.join()
    assert len(removal.done) == 1500


def test_a_large_failed_set_is_counted_in_flat_memory_and_not_again_for_a_refresh(site, monkeypatch):
    fail(site.adapter, jobs.note, "ConnectionError")
    read, loads, may_read = [0], Parked.loads, threading.Event()

    def counting(*record):
        may_read.wait()
        read[0] += 1
        return loads(*record)

    monkeypatch.setattr(Parked, "loads", counting)
    visitor, peaks = client(), []
    with monkeypatch.context() as impatient:
        impatient.setattr(readings, "PATIENCE", 0)
        assert "Still counting" in text_of(visitor.get("/jobs/failed"))
        asked = text_of(visitor.post("/failed/discard", headers=HERE, follow_redirects=True))
        assert "Still counting" in asked
        assert "cannot be undone" not in asked
        may_read.set()
    visitor.get("/jobs/failed")
    for doublings, size in [(9, "512"), (4, "8,192")]:
        with raw.database(site) as db:
            for _ in range(doublings):
                db.execute("insert into unijob_failed (queue, record) select queue, record from unijob_failed")
        tracemalloc.start()
        assert f"{size} jobs" in text_of(visitor.get("/jobs/failed"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
    before = read[0]
    for path in ("/", "/jobs/failed", "/jobs/failed?name=note", f"/jobs/failed?job={jobs.note.name}"):
        assert "8,192" in text_of(visitor.get(path))
    assert read[0] == before


def test_the_command_gives_the_same_summary_and_acts_on_a_group(site):
    fail(site.adapter, jobs.fails, "KeyError")
    many = fail(site.adapter, jobs.note, "ConnectionError", 3)
    rows = [line.split() for line in site.command("failed").stdout.splitlines()[1:]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [("3", jobs.note.name, "2"), ("1", jobs.fails.name, "0")]
    assert [each["count"] for each in site.report("failed", "--name", "NOT")] == [3]
    assert site.report("failed", "discard", "--error", "connection") == {"discarded": many}


def test_an_action_works_once_in_any_process_and_says_how_it_went(site, monkeypatch):
    unijob.schedule("nightly", jobs.note.prepare("tick"), cron="0 0 * * *")
    visitor = client()
    asked = press(visitor, visitor.get("/schedules"), "Run now")
    said = {re.search(r"Enqueued \S+ as \w+", press(each, asked, "Run now").text)[0] for each in (visitor, client())}
    assert len(said) == 1
    assert site.counts().ready == 1

    [id] = fail(site.adapter, jobs.fails, "KeyError")
    page, other_tab = visitor.get(f"/job?id={id}"), visitor.get(f"/job?id={id}")
    [record] = site.parked()
    assert "Retried 1 job." in text_of(press(visitor, page, "Retry"))
    site.adapter.park(Parked.of(record.revived(), record.error))  # it has failed again at once
    press(visitor, page, "Retry")
    assert "Retried 0 of 1 job." in text_of(press(visitor, other_tab, "Retry"))
    assert site.counts().ready == 2
    action, fields = form_of(visitor.get(f"/job?id={id}"), "Retry")
    old = visitor.post(action, data=fields | {"ticket": "0" * 32}, headers=HERE, follow_redirects=True)
    assert "Nothing was done" in old.text

    may_send = threading.Event()

    def refuse(adapter, envelope):
        may_send.wait()
        raise unijob.errors.BrokerError("The broker is down.")

    monkeypatch.setattr(failed, "send_again", refuse)
    monkeypatch.setattr(receipts, "PATIENCE", 0)
    asked = press(visitor, visitor.get("/jobs/failed"), "Retry all failed jobs")
    assert "Retrying 1 job: 0 so far." in text_of(press(visitor, asked, "Retry 1 job"))
    may_send.set()
    ended = site.until(lambda: re.search(r'id="notice" class="notice bad".*?</span>', visitor.get("/").text, re.DOTALL))
    assert "Retried 0 of 1 job. Then it failed. The broker is down." in ended[0]


def test_a_jobs_page_and_a_cancel_say_what_is_known(site):
    sent = succeeds_at.enqueue(23)
    members = [jobs.note.prepare(n) for n in range(102)]
    flow = unijob.chain(unijob.group([*members, jobs.fails.prepare("last")]), jobs.note.prepare("never")).enqueue()
    site.drain()
    visitor = client(show_arguments=True)

    page = text_of(visitor.get(f"/job?id={sent.id}"))
    assert re.findall(r"(\d+) (?:now|\d+ s ago) \d+ s \S+:\d+ ValueError: not at attempt (\d+)", page) == [
        (str(n), str(n)) for n in range(4, 23)
    ]
    assert re.search(r"23 (now|\d+ s ago) \d+ s \S+ Succeeded", page)
    assert "the answer" in page
    assert "the answer" not in client().get(f"/job?id={sent.id}").text

    of_the_flow = visitor.get(f"/job?id={flow.id}")
    assert f"{jobs.fails.name} Failed" in text_of(visitor.get(link_of(of_the_flow, jobs.fails.name)))
    assert f"{jobs.note.name} Succeeded" in text_of(visitor.get(link_of(of_the_flow, jobs.note.name)))

    unijob.enqueue_all(jobs.note.prepare(n) for n in range(2100))
    far_back = jobs.note.enqueue("far back")
    assert f"{jobs.note.name} Ready" in text_of(visitor.get(f"/job?id={far_back.id}"))
    delayed = jobs.note.using(wait=timedelta(days=7)).enqueue("later")
    assert site.command("cancel", "nope123", sent.id, delayed.id).stdout.splitlines() == [
        "No job with the id nope123 was found. It will not start, if a job has that id.",
        f"{sent.id} has already succeeded, so there was nothing to cancel.",
        f"Cancelled {delayed.id}.",
    ]
    assert re.search(f"Cancelled {delayed.id} .* Will not run", text_of(visitor.get("/jobs/delayed")))
    typo = press(visitor, press(visitor, visitor.get("/job?id=nope456"), "Cancel it anyway"), "Cancel the job")
    assert re.search(r'id="notice" class="notice warn"[^>]*>\s*<span>No job with the id nope456', typo.text)


def test_the_overview_leads_with_what_is_wrong(site):
    unijob.schedule("nightly", jobs.note.prepare("tick"), cron="0 0 * * *")
    adapters = {"default": site.adapter}
    site.adapter.send([control_message(SWEEP, site.adapter, "default", 600)])
    standing = status.standing(site.adapter)
    assert standing.queues["default"].delayed == 0
    assert standing.drained is False

    old = jobs.note.using(queue="mail").prepare(1).envelope()
    site.adapter.send([old.replace(enqueued_at=datetime.now(UTC) - timedelta(minutes=10))])
    fail(site.adapter, jobs.fails, "KeyError", 2)
    elsewhere = [
        Beat(host="a", pid=1, backend="default", queues=["default"]),
        Beat(host="b", pid=1, backend="new", queues=["mail"]),
    ]
    assert [each.text for each in problems(adapters, status.status(adapters), elsewhere)] == [
        "The queue mail has 1 job and no worker.",
        "The queue mail is behind: a job has waited 10 min.",
        "Nobody runs the schedule nightly. Start `unijob scheduler` with this application.",
        "2 jobs have failed.",
    ]
    assert "Overview No worker is running. The queue mail is behind" in text_of(client().get("/"))
    assert "nightly Nobody runs it" in text_of(client().get("/schedules"))
    assert "The queue mail is behind" in site.command("status").stdout

    site.configure(store="redis://127.0.0.1:1/0")
    overview = text_of(client().get("/"))
    assert "The store does not answer, so pauses" in overview
    assert "mail May be paused" in overview


def test_without_the_application_nothing_is_called_drained(site):
    for waits_under_a_prefix in (False, True):
        if waits_under_a_prefix:
            site.configure()
            featured_jobs.brief.enqueue("waits", 0)
        site.configure(queue_prefix=None)
        app = with_token("secret", "127.0.0.1", [], lambda: {"default": site.adapter}, has_application=False)
        overview = text_of(app.test_client().get("/?token=secret"))
        assert "Drained" not in overview
        assert "No application is loaded." in overview
        assert (site.prefix in overview.partition("Cannot tell")[2]) == waits_under_a_prefix


def test_a_hosts_own_queue_has_no_pause(make_site):
    from rq import Queue

    site = make_site("attached-rq+redis")
    with site.server.client() as redis:
        redis.select(1)
        Queue("their reports", connection=redis).enqueue("time.sleep", 0)
    visitor = client()
    overview = visitor.get("/")
    assert "their reports The host's own 1 " in text_of(overview)
    assert "Pause their reports" not in overview.text
    refused = visitor.post("/queues/pause", data={"queue": "their reports"}, headers=HERE, follow_redirects=True)
    assert "Nothing was paused." in refused.text
    assert "Paused mail. The host's own tasks go on." in text_of(press(visitor, overview, "Pause mail"))
