import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import ONE_FOR_EACH_BROKER
from set_ups import LOCAL
from set_ups import SET_UPS as MEASURED
from support import raw
from unijob._config.adapters import open_url
from unijob._matrix import cells, tables
from unijob._matrix.runner import Trial, run_all
from unijob.adapter import Capabilities
from unijob_contract import jobs

ROOT = Path(__file__).parents[2]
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
    data = tables.shipped()
    assert (ROOT / "compat_matrix.md").read_text() == tables.markdown(data)
    assert tables.first_table(data) in (ROOT / "README.md").read_text()


def test_the_command_prints_the_shipped_results():
    command = [sys.executable, "-m", "unijob", "matrix"]
    assert json.loads(subprocess.check_output([*command, "--json"])) == tables.shipped()
    assert "Dramatiq, RabbitMQ" in subprocess.check_output(command, text=True)


def contents(site):
    if raw.broker(site) == "amqp":
        return site.server.list_names()
    return raw.everything(site)


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, "dramatiq+redis"])
def test_an_interrupted_probe_leaves_the_broker_as_it_was(make_site, name, tmp_path):
    site = make_site(name)
    if raw.broker(site) == "redis":
        site.url = site.url.replace("/0", "/2")
        site.configure()
    jobs.note.enqueue("the user's own")
    before = contents(site)

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    probe = site.launch([sys.executable, "-m", "unijob", "probe", "--only", "long_delay,failure"], TMPDIR=str(scratch))
    site.until(lambda: sum(path.read_text().count("\n") for path in scratch.glob("*/journal")) >= 3)
    probe.process.send_signal(signal.SIGINT)

    assert probe.wait() == 1
    assert contents(site) == before
    assert list(scratch.iterdir()) == []
