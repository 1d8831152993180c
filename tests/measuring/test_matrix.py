import copy
import json
import signal
import sys

import pytest
from click.testing import CliRunner

import pages
import regenerate
from conftest import ONE_FOR_EACH_BROKER
from set_ups import LOCAL
from set_ups import SET_UPS as MEASURED
from support import raw
from unijob._cli.main import main
from unijob._config.adapters import open_url
from unijob._config.settings import settings
from unijob._matrix import cells, summary, tables
from unijob._matrix.runner import Trial, run_all
from unijob.adapter import Capabilities
from unijob_contract import jobs

ROWS = {(row["set_up"], row["view"], row["pool"]): row for row in tables.shipped()["rows"]}


@pytest.mark.parametrize(
    ("fault", "reading"),
    [
        ("ignores priority", cells.PRIORITIES),
        ("fires early", cells.DELAYED),
        ("skips timeouts", cells.TIMEOUT),
        ("drops retries", cells.RETRIES),
        ("drops jobs", cells.ASYNC),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_probe_says_no_to_an_adapter_that_breaks_its_word(fault, reading):
    probe, read = reading
    trials = [Trial(probe, {"fault": each, "patience": 8}, "measuring.faulty:Faulty") for each in (fault, "none")]
    run_all(trials, lanes=2)
    broken, sound = (cells.words(trial.result, read) for trial in trials)

    assert broken.startswith("No")
    assert sound in ("Yes", "Job")
    if reading is not cells.ASYNC:
        assert cells.disagreements(Capabilities(), {probe: trials[0].result})


@pytest.mark.parametrize("set_up", MEASURED, ids=lambda set_up: set_up.title)
def test_declared_capabilities_agree_with_the_measurements(make_site, set_up):
    name = f"{set_up.host}+{set_up.broker}"
    for view, site in [("URL", make_site(name)), ("attached", make_site(f"attached-{name}", tuning={}))]:
        declared, row = site.adapter.capabilities("other"), ROWS[set_up.title, view, None]
        # A setting that the adapter's own worker command has is part of what it declares.
        command = site.adapter.worker_command(["default"]) or ""
        given = {
            probe: each["result"] for probe, each in row["mended"].items() if each["setting"].strip("`") in command
        }
        assert cells.disagreements(declared, row["results"] | given) == [], view
        assert row["supplied"] == sorted(declared.supplied), "the results are stale"
        # What unijob does not supply has to be the backend's own, alone. From a URL, only RabbitMQ's can be.
        native = {"priority", "delay", "timeout", "retry"} - declared.supplied
        assert view == "attached" or native == ({"priority"} if set_up.broker == "amqp" else set())
        alone = ROWS[set_up.title, "alone", None]
        if "priority" in native and declared.priority:
            best = alone["mended"].get("priority", {}).get("result") or alone["results"]["priority"]
            assert best["levels"] == 10
    for probe, (_, tuning) in (set_up.mends | set_up.attached_mends).items():
        declared = make_site(f"attached-{name}", tuning=tuning).adapter.capabilities("other")
        assert cells.disagreements(declared, {probe: row["mended"][probe]["result"]}) == [], probe


@pytest.mark.parametrize("title", LOCAL)
def test_so_do_those_of_inline_and_thread(title):
    declared = open_url(LOCAL[title], None).capabilities("default")
    assert cells.disagreements(declared, ROWS[title, "URL", None]["results"]) == []


def test_the_pages_are_what_the_data_renders():
    for page in pages.PAGES:
        assert page.read_text() == pages.rendered(tables.shipped(), page)


def test_every_shipped_probe_saw_its_jobs_run():
    assert [
        (key, probe) for key, row in ROWS.items() for probe, each in row["results"].items() if "silent" in each
    ] == []


def matrix(*arguments, status=0):
    result = CliRunner().invoke(main, ["matrix", *arguments])
    assert result.exit_code == status, result.output
    return result.output


def test_the_command_fits_one_screen_and_has_the_rest_on_request():
    lines = matrix().splitlines()

    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80
    assert sum("Celery, SQS" in line for line in lines) == 2
    assert "Stops and kills" in matrix("--full")
    assert json.loads(matrix("--json")) == tables.shipped()


def test_need_lists_the_set_ups_that_give_it_with_their_settings():
    rows = json.loads(matrix("--need", "Priorities, rate", "--broker", "rabbitmq", "--json"))["rows"]
    found = {(row["set_up"], row["view"]): row["settings"] for row in rows}

    assert found["Celery, RabbitMQ", "attached"] == ["`task_queue_max_priority`", "`store=`"]
    assert found["Celery, RabbitMQ", "URL"] == ["`store=`"]
    assert ("Celery, RabbitMQ", "alone") not in found  # its rate is for each worker
    assert all(title.endswith("RabbitMQ") for title, _ in found)
    assert "visibility_timeout" in matrix("--need", "delayed", "--broker", "redis")
    assert "priorities" in matrix("--need", "priority", status=1)


def listed(*arguments):
    return {(row["set_up"], row["view"]): row for row in json.loads(matrix(*arguments, "--json"))["rows"]}


def test_need_takes_every_column_from_one_worker_command():
    celery, huey = ("Celery, Redis", "attached"), ("Huey, SQLite", "attached")
    apart, together = listed("--need", "timeout"), listed("--need", "timeout,asyncio")

    assert apart[celery]["command"] == "celery -A APP worker"
    assert apart[huey]["command"] == "huey_consumer APP.huey -k process"
    assert together[celery]["command"] == "celery -A APP worker -P threads -c N"
    assert together[huey]["command"] == "huey_consumer APP.huey -w N"
    assert "does not stop a sleep" not in matrix("--need", "timeout", "--broker", "sqlite")
    assert "does not stop a sleep" in matrix("--need", "timeout,asyncio", "--broker", "sqlite")
    assert listed("--need", "delayed")["RQ, Redis", "alone"]["command"].endswith("--with-scheduler")


def test_a_command_is_not_listed_for_what_is_unmeasured_or_failed_in_combination():
    row = copy.deepcopy(ROWS["Huey, SQLite", "URL", None])
    row["results"]["together"] = {"held": {"timeout": False, "asyncio": True, "delay": True}}
    del row["results"]["retries"]
    [line] = summary.lines({"rows": [row]})

    assert line.command_for(["Timeout", "Asyncio"]) is None
    assert line.command_for(["Retries"]) is None
    assert line.answers["Retries"].word == "?"
    assert line.command_for(["Delayed", "Asyncio"]).is_checked(["Delayed", "Asyncio"])
    assert not line.command_for(["Delayed", "Rate"]).is_checked(["Delayed", "Rate"])


def test_the_probe_of_combinations_names_the_ability_that_breaks():
    spec = {"fault": "fires early", "abilities": ["delay", "retries"]}
    trial = Trial("together", spec, "measuring.faulty:Faulty")
    run_all([trial], lanes=1)

    assert trial.result == {"held": {"delay": False, "retries": True}}


def test_a_long_run_goes_on_after_a_probe_that_cannot_run():
    broken, sound = Trial("outside", {}, "no_such:Subject"), Trial("outside", {"url": "inline://"})
    run_all([broken, sound], lanes=1, long_run=True)

    assert "no_such" in broken.error
    assert sound.result == {"outside": False}


def test_those_who_have_only_postgresql_get_advice_and_every_set_up():
    printed = matrix("--broker", "postgresql")

    assert printed.startswith("You have only PostgreSQL.")
    assert "procrastinate+postgresql://" in printed
    assert "PostgresHuey" in printed
    assert {title.partition(",")[0] for title, _ in listed("--broker", "postgresql")} == {
        "Huey",
        "django.tasks",
        "Procrastinate",
    }


def test_those_on_sqs_learn_what_keeps_a_killed_job():
    found = listed("--broker", "sqs", "--need", "kills")

    assert found["Celery, SQS", "attached"]["settings"] == ["`store=`"]
    assert "task_acks_late" in found["Celery, SQS", "alone"]["settings"][0]
    assert "It needs store=." in matrix("--broker", "sqs")
    assert ("Huey, Redis", "alone") not in listed("--need", "kills")
    assert ("django.tasks, django-tasks-db", "attached") not in listed("--need", "kills")


def test_those_on_asyncio_see_the_queues_that_are_made_for_it():
    alone = {title.partition(",")[0] for title, view in listed("--need", "asyncio") if view == "alone"}

    assert {"arq", "Taskiq", "Procrastinate"} <= alone


def test_a_partial_run_keeps_the_other_results():
    shipped = tables.shipped()["rows"]

    assert list(regenerate.as_planned(shipped).values()) == shipped
    assert {row.heading for row in regenerate.chosen_rows(["ARQ", "huey, sqlite"], ["alone"])} == {
        ("arq, Redis", "alone", None),
        ("Huey, SQLite", "alone", None),
        ("Huey, SQLite", "alone", "process"),
    }
    assert regenerate.merged_versions({"RQ": "3.1", "Huey": "3.6"}, {"RQ": "3.2"}) == {
        "RQ": "3.1 and 3.2",
        "Huey": "3.6",
    }


def contents(site):
    if raw.broker(site) == "amqp":
        return site.server.list_names()
    return raw.everything(site)


@pytest.fixture
def interruptible_children():
    """A shell starts a background job with SIGINT ignored, and children inherit that. They inherit no handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible_children")
@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, "dramatiq+redis"])
def test_an_interrupted_probe_leaves_the_broker_as_it_was(make_site, name, tmp_path):
    site = make_site(name)
    if raw.broker(site) == "redis":
        site.url = site.url.replace("/0", "/2")
        site.configure()
    jobs.note.enqueue("the user's own")
    if store := settings().opened_store:
        store.vet()  # any worker makes its tables
    before = contents(site)

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    probe = site.launch([sys.executable, "-m", "unijob", "probe", "--only", "long_delay,failure"], TMPDIR=str(scratch))
    site.until(lambda: sum(path.read_text().count("\n") for path in scratch.glob("*/journal")) >= 3)
    probe.process.send_signal(signal.SIGINT)

    assert probe.wait() == 1
    assert contents(site) == before
    assert list(scratch.iterdir()) == []
