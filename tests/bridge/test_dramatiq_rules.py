"""The bridge's rules, with Dramatiq's own middleware, on the test's queue."""

import time

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import ResultFailure

import unijob
import unijob_dramatiq
from bridge import dramatiq_shop
from support.servers import free_port
from unijob._config.settings import settings
from unijob_contract import journal


@pytest.fixture
def make(job_queue, own_hooks, monkeypatch):
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)
    return lambda scheme="redis", **options: dramatiq_shop.make(f"{scheme}://127.0.0.1:{free_port()}", **options)


@pytest.fixture
def shop(make):
    return make()


def entries(mark):
    return [entry for entry in journal.read() if entry.mark == mark]


def test_an_actor_is_a_job_with_its_name_and_id_under_the_hosts_middleware(make, job_queue):
    shop = make(queue="mail")
    token = dramatiq_shop.tenant.set("acme")
    message = shop.note.send_with_options(args=["later"], delay=60_000)
    dramatiq_shop.tenant.reset(token)
    [waiting] = job_queue.enqueued()
    assert (waiting.job, waiting.id, waiting.queue) == ("note", message.message_id, "mail")
    assert job_queue.arguments(waiting) == {"mark": "later"}

    assert job_queue.drain(advance=59) == 0
    job_queue.drain(advance=2)
    [entry] = entries("later")
    assert (entry.tenant, entry.id) == ("acme", message.message_id)
    assert message.get_result() == "later"


def test_pipelines_groups_and_async_actors_give_their_results(shop, job_queue):
    piped = (shop.add.message(1, 2) | shop.add.message(4) | shop.waits.message()).run()
    group = dramatiq.group([shop.add.message(1, 1), shop.add.message(2, 2)])
    group.add_completion_callback(shop.note.message("all done"))
    group.run()
    job_queue.drain()

    assert piped.get_result() == 7
    assert list(group.get_results()) == [2, 4]
    assert sorted(map(str, journal.marks())) == ["7", "all done", "process_boot"]


def test_a_message_without_retries_left_is_parked_and_starts_anew_when_retried(shop, job_queue, seen):
    message = shop.flaky.send(4)
    job_queue.drain(advance=10, raise_errors=False)
    assert [name for name in seen if name != "started"] == ["enqueued", "retried", "retried", "parked"]
    with pytest.raises(ResultFailure, match="ConnectionError"):
        message.get_result()

    settings().adapter.send([settings().adapter.parked.pop().revived()])
    job_queue.drain(advance=10)
    assert [entry.retries for entry in entries("flaky")] == [0, 1, 2, 0, 1]
    assert message.get_result() == "at last"


def test_a_message_that_is_too_old_is_parked_and_an_expected_error_is_not(shop, job_queue):
    old = shop.broker.enqueue(shop.note.message_with_options(args=["old"], max_age=60_000).copy(message_timestamp=1))
    shop.picky.send_with_options(on_failure=shop.failed)
    job_queue.drain(raise_errors=False)
    assert [entry.error for entry in entries("on_failure")] == ["KeyError"]
    assert [(each.id, each.error.message) for each in job_queue.parked] == [
        (old.message_id, "Message age limit exceeded")
    ]

    settings().adapter.send([settings().adapter.parked.pop().revived()])
    job_queue.drain()
    assert old.get_result() == "old"


def test_the_middleware_hears_of_a_message_that_an_override_lets_expire(shop, job_queue):
    unijob.configure(overrides={"note": {"expires": 0.001}})
    message = shop.note.send("expired")
    time.sleep(0.002)
    job_queue.drain()
    with pytest.raises(ResultFailure, match="expired"):
        message.get_result()


def test_a_link_that_cannot_be_sent_is_not_lost(shop, job_queue):
    job_queue.pretend_lacking("priority")
    (shop.add.message(1, 2) | shop.picky.message()).run()
    unencodable = dramatiq.actor(lambda: {1, 2}, actor_name="unencodable", broker=shop.broker, store_results=False)
    (unencodable.message() | shop.note.message()).run()
    job_queue.drain()

    refused, stuck = job_queue.parked
    assert (refused.job, stuck.job) == ("picky", "unencodable")
    assert "priority" in refused.error.message
    assert "it has run, but what follows it was not sent" in stuck.error.message


def test_priorities_keep_their_order(make, job_queue):
    shop = make("amqp")
    shop.broker.max_priority = 10
    shop.picky.send()
    for priority in [None, 1, 5, 10, 200]:
        shop.note.send_with_options(args=["x"], broker_priority=priority)
    assert [each.priority for each in job_queue.enqueued()] == [9, 5, 4, 2, 0, 0]


def test_the_hosts_own_enqueue_still_has_its_say(make, job_queue):
    class Loud(RedisBroker):
        def enqueue(self, message, *, delay=None):
            return super().enqueue(message.copy(args=(message.args[0].upper(),)), delay=delay)

    shop = make(kind=Loud)
    unijob_dramatiq.bridge(shop.broker)  # as when Django's settings change
    shop.note.send("quiet")
    assert [job_queue.arguments(each) for each in job_queue.enqueued()] == [{"mark": "QUIET"}]


def test_a_job_that_takes_an_actors_name_takes_its_messages(shop, job_queue):
    piped = (shop.add.message(2, 3) | shop.note.message()).run()
    del shop.broker.actors["add"]

    @unijob.job(name="add")
    def multiply(x: int, y: int) -> int:
        return x * y

    job_queue.drain()
    assert piped.get_result() == 6


def test_a_stub_broker_is_untouched_and_anything_else_is_refused(job_queue):
    stub = StubBroker(middleware=[])
    unijob_dramatiq.bridge(stub)
    dramatiq.actor(lambda: None, actor_name="stubbed", broker=stub).send()
    assert stub.queues["default"].qsize() == 1

    with pytest.raises(unijob.ConfigurationError, match="takes a Dramatiq broker, and was given a str"):
        unijob_dramatiq.bridge("shop.broker")
