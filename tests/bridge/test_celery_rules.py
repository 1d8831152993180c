"""The bridge's rules, with Celery's own code for messages and runs, on the test's queue."""

from datetime import timedelta

import celery
import pytest
from celery import bootsteps
from celery.exceptions import MaxRetriesExceededError, TaskRevokedError
from kombu import Exchange, Queue
from kombu.common import Broadcast

import unijob
from bridge import celery_shop
from support.servers import free_port
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import refused_on_its_routes
from unijob_contract import journal


@pytest.fixture
def make(job_queue, own_hooks):
    nothing_listens = f"redis://127.0.0.1:{free_port()}"
    return lambda **conf: celery_shop.make(
        **{"broker_url": nothing_listens, "result_backend": "cache+memory://", **conf}
    )


@pytest.fixture
def shop(make):
    return make()


def send_the_parked_job_again():
    """What `unijob failed retry` sends."""
    [parked] = settings().adapter.parked
    settings().adapter.parked.clear()
    settings().adapter.send([parked.revived()])


@pytest.mark.parametrize(
    "conf",
    [
        {},
        {"task_protocol": 1},
        {"task_compression": "gzip"},
        {"task_serializer": "pickle", "accept_content": ["pickle", "json"]},
    ],
)
def test_a_task_is_a_job_with_its_name_and_id(make, job_queue, conf):
    shop = make(**conf)
    result = (shop.add.s(1, 2) | shop.add.s(3)).delay()
    [waiting] = job_queue.enqueued()
    assert (waiting.job, waiting.id, waiting.queue, waiting.priority) == ("add", result.parent.id, "default", 5)

    job_queue.drain()
    assert result.result == 6


def test_a_base_class_retries_a_bound_task_under_a_decorator(shop, job_queue, seen):
    result = shop.flaky.delay(2)
    job_queue.drain(advance=1)

    assert result.result == 2
    assert journal.marks() == ["called", "called", "called", "on_success"]
    assert [name for name in seen if name != "started"] == ["enqueued", "retried", "retried", "succeeded"]


def test_a_task_without_retries_left_is_failed_and_parked_and_starts_anew_when_retried(shop, job_queue):
    result = shop.polls.apply_async(expires=60)
    job_queue.drain(advance=100, raise_errors=False)
    assert isinstance(result.result, MaxRetriesExceededError)
    assert [each.error.type for each in job_queue.parked] == ["MaxRetriesExceededError"]

    send_the_parked_job_again()
    job_queue.drain(advance=1, raise_errors=False)
    assert [entry.retries for entry in journal.read()] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("error", "state", "parked"), [("KeyError", "FAILURE", 0), ("Ignore", "PENDING", 0), ("OSError", "FAILURE", 1)]
)
def test_only_a_failure_that_the_host_does_not_expect_is_parked(shop, job_queue, error, state, parked):
    result = shop.raises.delay(error)
    job_queue.drain(raise_errors=False)
    assert (result.state, len(job_queue.parked)) == (state, parked)


@pytest.mark.parametrize(("requeue", "runs", "parked"), [(True, 2, 0), (False, 1, 1)])
def test_a_rejected_task_is_requeued_or_parked(shop, job_queue, requeue, runs, parked):
    shop.rejects.delay(requeue)
    job_queue.drain(raise_errors=False)
    assert (len(journal.marks()), len(job_queue.parked)) == (runs, parked)


def test_send_task_keeps_headers_and_a_delay_of_weeks(shop, job_queue):
    shop.app.send_task("note", ["late"], countdown=timedelta(weeks=3).total_seconds(), headers={"tenant": "acme"})
    job_queue.drain(advance=timedelta(days=20))
    assert journal.marks() == []

    job_queue.drain(advance=timedelta(days=2))
    assert journal.read()[0].headers["tenant"] == "acme"


def test_a_task_that_no_worker_knows_is_failed_when_it_is_parked(shop, job_queue):
    result = shop.app.send_task("gone")
    job_queue.drain(advance=3600, raise_errors=False)
    assert (result.state, job_queue.parked[0].error.type) == ("FAILURE", "UnknownJob")


def test_a_pickle_that_the_host_would_not_accept_is_parked_unread(shop, job_queue):
    class Unpickled:
        def __reduce__(self):
            return journal.write_outside, ("unpickled",)

    shop.note.apply_async([Unpickled()], serializer="pickle")
    job_queue.drain(raise_errors=False)
    assert (journal.marks(), job_queue.parked[0].error.type) == ([], "ContentDisallowed")


def test_expired_and_revoked_tasks_are_revoked_in_the_hosts_eyes(shop, job_queue):
    expired = shop.note.apply_async(["expired"], countdown=10, expires=5)
    revoked = shop.note.apply_async(["revoked"], countdown=10)
    revoked.revoke()
    assert revoked.state == "REVOKED"

    job_queue.drain(advance=11)
    assert isinstance(expired.result, TaskRevokedError)
    assert (journal.marks(), job_queue.parked) == ([], [])


def test_a_retry_expires_as_it_did(shop, job_queue):
    result = shop.polls.apply_async([10], expires=5)
    job_queue.drain(advance=11)
    assert (result.state, journal.marks()) == ("REVOKED", ["polls"])


def test_a_call_with_a_connection_to_another_broker_goes_there(shop, job_queue):
    with shop.app.connection_for_write("memory://") as elsewhere:
        shop.app.send_task("theirs", queue="theirs", connection=elsewhere)
        assert elsewhere.default_channel.basic_get("theirs", no_ack=True).headers["task"] == "theirs"
    with shop.app.connection_for_write() as own:
        shop.add.apply_async((1, 2), connection=own)
    assert [each.job for each in job_queue.enqueued()] == ["add"]


def test_what_stays_behind_with_celerys_worker_is_named(make):
    shop = make(
        worker_send_task_events=True,
        task_queues=[Queue("celery", queue_arguments={"x-message-ttl": 5000, "x-max-priority": 3})],
        beat_schedule={"nightly": {"task": "add", "schedule": 60, "options": {"queue": "nightly"}}},
    )
    shop.app.steps["worker"].add(type("Probe", (bootsteps.Step,), {}))
    registry.load_for_workers()
    flower, steps, queue = registry.bridge_named("celery").bridge.notes()
    assert "Flower" in flower
    assert steps.endswith("do not run: Probe.")
    assert "no longer has x-message-ttl:" in queue
    assert "nightly" in registry.known_queues()


def test_a_backend_without_a_store_is_named(own_hooks):
    celery_shop.make(broker_url="redis://nowhere.invalid", result_backend="cache+memory://")
    bridge = registry.bridge_named("celery").bridge
    unijob.configure("dramatiq+amqp://nowhere.invalid", store="redis://nowhere.invalid")
    assert bridge.notes() == []
    unijob.configure("dramatiq+amqp://nowhere.invalid")
    (note,) = bridge.notes()
    assert note.startswith("Without a store, Celery's revoke")


def test_only_a_limit_that_is_given_refuses_a_large_message(shop):
    shop.size.delay("x" * 2_000_000)
    unijob.configure(max_size=1024 * 1024)
    with pytest.raises(unijob.SerializationError, match="larger than"):
        shop.size.delay("x" * 2_000_000)


@pytest.mark.parametrize(
    ("conf", "given", "ours"),
    [
        ({}, [None, 0, 2, 3, 6, 9], [5, 5, 5, 6, 7, 8]),
        ({"broker_transport_options": {"priority_steps": list(range(10))}}, [None, 1, 9], [0, 1, 9]),
        ({"broker_url": "amqp://127.0.0.1:1", "task_queue_max_priority": 3}, [None, 1, 3, 200], [5, 4, 2, 2]),
        ({"broker_url": "amqp://127.0.0.1:1", "task_queue_max_priority": 19}, [None, 10, 19], [9, 4, 0]),
        ({"broker_url": "amqp://127.0.0.1:1"}, [None, 9], [5, 5]),
    ],
)
def test_priorities_keep_the_order_that_the_old_broker_gave_them(make, job_queue, conf, given, ours):
    shop = make(**conf)
    for priority in given:
        shop.add.apply_async((1, 2), priority=priority)
    assert [each.priority for each in job_queue.enqueued()] == ours


def test_a_backend_without_priorities_refuses_only_a_task_that_asks_for_one(make, job_queue):
    shop = make(broker_transport_options={"priority_steps": list(range(10))})
    job_queue.pretend_lacking("priority")
    shop.add.delay(1, 2)
    with pytest.raises(unijob.UnsupportedOption, match="priority"):
        shop.add.apply_async((1, 2), priority=3)


def test_routes_and_exchanges_give_the_queue(make, job_queue):
    feeds = Queue("feeds", Exchange("topics", "topic"), routing_key="feed.#")
    shop = make(task_queues=[Queue("celery"), feeds, Broadcast("all")], task_routes={"add": {"queue": "maths"}})
    shop.add.delay(1, 2)
    shop.note.apply_async(["a"], exchange="topics", exchange_type="topic", routing_key="feed.import")
    assert [each.queue for each in job_queue.enqueued()] == ["maths", "feeds"]

    with pytest.raises(unijob.UnsupportedOption, match="every worker"):
        shop.note.apply_async(["a"], queue="all")
    registry.load_for_workers()
    assert {"default", "feeds", "maths"} <= set(registry.known_queues())
    assert "all" not in registry.known_queues()


def test_a_rate_limit_is_refused_until_an_override_gives_the_rate(shop, job_queue):
    with pytest.raises(unijob.UnsupportedOption, match=r'"limited": {"rate": unijob.Rate\(1, per=2\)'):
        shop.limited.delay()

    unijob.configure(overrides={"limited": {"rate": unijob.Rate(1, per=60), "queue": "slow"}})
    shop.limited.delay()
    shop.limited.delay()
    assert job_queue.enqueued()[0].queue == "slow"
    job_queue.drain(advance=10)
    assert journal.marks() == ["limited"]
    job_queue.drain(advance=60)
    assert journal.marks() == ["limited", "limited"]


@pytest.mark.parametrize(
    "override",
    [{"retry": unijob.Retry()}, {"debounce": unijob.Debounce(1)}, {"limit": unijob.Limit(on_conflict="discard")}],
)
def test_an_override_that_would_repeat_or_drop_a_call_is_refused(shop, override):
    unijob.configure(overrides={"add": override})
    assert "bridged task" in next(refused_on_its_routes(registry.find("add")))
    with pytest.raises(unijob.UnsupportedOption, match="bridged task"):
        shop.add.delay(1, 2)


def test_an_overrides_function_gets_the_tasks_own_arguments(shop, job_queue):
    unijob.configure(overrides={"note": {"priority": lambda mark, *more: len(mark)}})
    shop.note.delay("abc")
    assert job_queue.enqueued()[0].priority == 3


def test_what_needs_the_old_broker_is_refused(make, shop):
    with pytest.raises(unijob.UnsupportedOption, match="needs Celery's own workers"):
        shop.app.control.inspect().stats()
    with pytest.raises(unijob.UnsupportedOption, match="purge"):
        shop.app.control.purge()
    with pytest.raises(unijob.UnsupportedOption, match="not be sent SIGUSR1"):
        shop.app.control.revoke("an id", terminate=True, signal="SIGUSR1")
    with pytest.raises(unijob.ConfigurationError, match="rpc://"):
        make(result_backend="rpc://").add.delay(1, 2)


def test_eager_mode_is_untouched(make, job_queue):
    assert make(task_always_eager=True).add.delay(1, 2).get() == 3
    job_queue.assert_none_enqueued()


def test_two_applications_cannot_share_a_bridge(shop):
    with pytest.raises(unijob.ConfigurationError, match="bridged already"):
        celery_shop.unijob_celery.bridge(celery.Celery("another", set_as_current=False))


@pytest.mark.parametrize("still_declared", [True, False])
def test_a_job_that_takes_a_tasks_name_takes_its_messages(shop, job_queue, still_declared):
    alone, chained = shop.add.delay(1, 2), (shop.add.s(1, 2) | shop.note.s()).delay()
    if not still_declared:
        del shop.app.tasks["add"]
    unijob.job(lambda x, y: x * 10 + y, name="add")
    job_queue.drain()
    assert (alone.result, chained.result) == (12, 12)
