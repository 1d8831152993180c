"""A library's jobs keep to the rules and the queues of a host that has not heard of them."""

import pytest
from celery import Celery
from huey import MemoryHuey
from kombu import Queue
from redis import Redis

import unijob
from unijob._enqueue.refusal import queues_in_use
from unijob._runtime import runtime
from unijob_celery import CeleryAdapter
from unijob_contract import jobs
from unijob_contract.journal import marks
from unijob_huey import HueyAdapter
from unijob_rq import RQAdapter

from .test_django_hosts import url  # noqa: F401


def celery_app(**conf):
    app = Celery(set_as_current=False, broker=conf.pop("broker", "memory://"))
    app.conf.update(conf)
    return app


def test_an_eager_celery_skips_delays_and_keeps_errors_unless_it_propagates(caplog):
    app = celery_app(task_always_eager=True)
    unijob.configure(CeleryAdapter(app))
    assert not unijob.supports("background")
    assert not unijob.supports("delay")
    jobs.note.using(wait=3600).enqueue("delayed")
    jobs.fails.enqueue("put off", ["Later"])
    jobs.fails.enqueue("kept", ["OSError"])
    assert marks() == ["delayed", "put off", "put off", "kept"]
    assert [type(record.exc_info[1]) for record in caplog.records if record.exc_info] == [OSError]
    app.conf.task_eager_propagates = True
    with pytest.raises(OSError, match="went wrong"):
        jobs.fails.enqueue("raised", ["OSError"])


def test_an_immediate_huey_keeps_errors_and_runs_no_delayed_job_early():
    unijob.configure(HueyAdapter(MemoryHuey(immediate=True)))
    jobs.fails.enqueue("kept", ["OSError"])
    with pytest.raises(unijob.UnsupportedOption, match=r"immediate mode.*optional=\['delay'\]"):
        jobs.note.using(wait=3600).enqueue("delayed")
    assert marks() == ["kept"]


def test_an_eager_host_does_not_hide_that_a_job_could_not_start():
    limited = {"*.note": {"limit": unijob.Limit(to=1)}}
    adapter = CeleryAdapter(celery_app(task_always_eager=True))
    unijob.configure(adapter, store="redis://localhost:1", overrides=limited)
    with pytest.raises(unijob.StoreError):
        jobs.note.enqueue("never")


def test_an_app_that_is_attached_again_has_one_background_step():
    """Django's set-up may have attached to it before the project's own call."""
    app = celery_app()
    CeleryAdapter(app)
    [first] = app.steps["worker"]
    CeleryAdapter(app)
    [second] = app.steps["worker"]
    assert second is not first


@pytest.fixture
def own_jobs():
    """Other tests are not to know the queues of these jobs."""
    with runtime.isolated():
        yield


@pytest.mark.parametrize("host", ["celery", "rq"])
def test_an_optional_queue_is_used_only_where_the_host_has_named_it(url, own_jobs, host):  # noqa: F811
    @unijob.job(name="thumbs.resize", queue="images", optional=["queue"])
    def resize(): ...

    @unijob.job(name="thumbs.index", queue="search")
    def index(): ...

    adapter = CeleryAdapter(celery_app(broker=url)) if host == "celery" else RQAdapter(Redis.from_url(url))
    unijob.configure(adapter)
    assert index.enqueue().queue == "search"
    assert resize.enqueue().queue == "default"
    assert {"images", "search"} & set(queues_in_use(adapter)) == {"search"}

    for naming in [
        {"queues": ["images"]},
        {"queues": ["ima*"]},
        {"overrides": {"thumbs.resize": {"queue": "images"}}},
        {"overrides": {"thumbs.resize": {"queue": lambda: "images"}}},
    ]:
        unijob.configure(adapter, **naming)
        assert resize.enqueue().queue == "images"
        assert "images" in queues_in_use(adapter)

    unijob.configure(adapter)
    assert resize.enqueue().queue == "default"  # to have sent there does not name it
    unijob.configure(f"{host}+{url}")
    assert resize.enqueue().queue == "images"
    if host == "celery":
        unijob.configure(CeleryAdapter(celery_app(broker=url, task_queues=[Queue("celery"), Queue("images")])))
        assert resize.enqueue().queue == "images"
