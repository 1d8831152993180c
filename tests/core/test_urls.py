import sys
import traceback

import pytest

import unijob
from unijob._config.settings import settings
from unijob_contract import jobs


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("celry+redis://h", r"Did you mean 'celery\+redis'.*such as celery\+redis://"),
        ("celery+sqs://key:hunter2@", r"attach to a Celery app.*store=URL"),
        ("postgres://u:hunter2@h/db", r'write procrastinate\+postgresql://, and run: pip install "unijob\[procr'),
        ("huey+postgresql://h/db", r"write procrastinate\+postgresql://"),
        ("rq+amqp://h", r"On that broker, use one of celery\+amqp://, dramatiq\+amqp://$"),
        ("celery+rabbitmq://h", r"Write celery\+amqp://"),
        ("celery+reddis://h", r"Did you mean 'celery\+redis'"),
        ("dramatiq+kafka://h", r"For another broker, attach.*DramatiqAdapter"),
        ("redis://:hunter2@h", r"celery\+redis://, dramatiq\+redis://, huey\+redis://, rq\+redis://$"),
        ("huey://", r"huey\+redis://, huey\+rediss://, huey\+sqlite://, huey\+unix://$"),
        ("user:hunter2@localhost:6379", "does not start with a scheme"),
        ("", "does not start with a scheme"),
        ("rq+redis://:hunter2/x@h", "%2F"),
        ("rq+redis://:123/hunter2@h", "%2F"),
        ("rq+redis://:hunter2#x@h", "%23"),
        ("rq+redis://:?hunter2@h", "%3F"),
        ("celery+amqp://u:?hunter2=1@h", "%3F"),
        ("huey+sqlite:///a#b.db", "%23"),
        ("rq+redis://a..b", "no valid host"),
        ("rq+redis://h?socket_timeout=60", "remove it"),
        ("rq+redis://:hunter2@h:port", "no valid host and port"),
        ("rq+redis://:hunter2@h/jobs", "database number"),
        ("rq+redis://h?password=hunter2&colour=red", "colour"),
        ("rq+redis://h?decode_responses=1", "remove it"),
        ("celery+amqp://u:hunter2@h?colour=red", "no option 'colour'"),
        ("celery+amqps://h?cacertfile=nowhere.pem", "does not exist"),
        ("huey+sqlite://jobs.db", "sqlite:///jobs.db"),
        ("huey+sqlite:///:memory:", "thread://"),
        ("huey+sqlite:///no/such/folder/jobs.db", "does not exist"),
        ("thread://?threads=0", "number of threads"),
    ],
)
def test_a_bad_url_names_its_cause_and_never_its_password(url, message):
    with pytest.raises(unijob.ConfigurationError, match=message) as caught:
        unijob.configure(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("unijob_rq", "rq"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "rq", None)
    with pytest.raises(unijob.ConfigurationError, match=r'pip install "unijob\[rq\]"'):
        unijob.configure("rq+redis://localhost")


def test_configure_beats_the_environment_and_no_repr_has_the_password(monkeypatch):
    monkeypatch.setenv("UNIJOB_URL", "thread://")
    unijob.configure()
    assert settings().adapter.name == "thread://"
    unijob.configure("dramatiq+amqp://user:hunter2@host/app")
    assert settings().adapter.name == "dramatiq+amqp://user:***@host/app"
    assert "hunter2" not in repr([settings(), settings().adapter, vars(settings().adapter)])


def test_a_relative_sqlite_path_stays_where_it_was_configured(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    unijob.configure("huey+sqlite:///my jobs.db")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    jobs.note.enqueue(1)
    assert [path.parent for path in tmp_path.rglob("my jobs.db")] == [tmp_path]
