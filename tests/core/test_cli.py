import pytest

from unijob.adapter import Failure, Parked
from unijob_contract import jobs


@pytest.fixture
def site(make_site):
    return make_site("huey+sqlite")


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["worker"], {"UNIJOB_URL": ""}, "No backend is configured"),
        (["failed", "list"], {"UNIJOB_URL": ""}, "No backend is configured"),
        (["worker", "--url", "inline://"], {}, "inline:// has no worker"),
        (["status", "--url", "thread://"], {}, "cannot count jobs"),
        (["status", "--url", "redis://localhost"], {}, "rq+redis://"),
        (["worker"], {"UNIJOB_APP": ""}, "No jobs are loaded"),
        (["worker", "-A", "no.such"], {}, "There is no module 'no.such'"),
        (["worker", "-A", "jobs:app"], {}, "-A takes a module"),
        (["worker", "-q", ""], {}, "-q names no queue"),
        (["worker", "-q", "mial"], {}, "Did you mean 'mail'"),
        (["worker", "-A", "typo.py"], {}, "typo.py, line 2"),
        (["failed", "show", "abc"], {}, "No parked job has the ID abc"),
        (["failed", "retry", "abc"], {}, "No parked job has the ID abc"),
        (["status", "--url", "huey+sqlite:///typo.py"], {}, "file is not a database"),
    ],
)
def test_a_mistake_is_one_message(site, arguments, environment, message):
    (site.folder / "typo.py").write_text("import unijob\n@unijob.job(priorty=1)\ndef f(): ...\n" + "#" * 2000)
    [line] = site.command(*arguments, code=1, **environment).stderr.splitlines()
    assert line.startswith("Error: ")
    assert message in line


def test_looking_at_a_mistyped_path_makes_no_file(site):
    typo = "huey+sqlite:///jbos.db"
    site.command("failed", "list", "--url", typo)
    site.command("migrate", "--from", typo, "--to", "default")
    assert "There is no file" in site.command("status", "--url", typo).stdout
    assert not list(site.folder.glob("jbos*"))


def test_discarding_needs_a_selection(site):
    assert "--all" in site.command("failed", "discard", code=2).stderr


def test_url_beats_configure_in_the_worker_and_in_its_jobs(site):
    (site.folder / "app.py").write_text(
        "import unijob, unijob_contract.jobs\nunijob.configure('huey+sqlite:///other.db')"
    )
    site.configure(queue_prefix=None)
    jobs.parent.enqueue("child")
    site.drain("-A", "app", "--url", site.url, UNIJOB_URL="")
    assert site.marks() == ["child"]
    assert not (site.folder / "other.db").exists()


def test_tables_show_errors_as_text(site):
    site.adapter.park(Parked.of(jobs.note.prepare(1).envelope(), Failure("ValueError", "[bold]x[/no] \x1b[2J")))
    assert r"ValueError: [bold]x[/no] \x1b[2J" in site.command("failed", "list").stdout
    assert site.command("status").stdout.splitlines()[1].split()[:5] == ["default", "0", "0", "0", "1"]
