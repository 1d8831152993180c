from contextvars import copy_context

import pytest
from cryptography.fernet import Fernet

import unijob
from moving.looking import waiting
from support import raw
from unijob_contract import jobs

OLD, NEW, OTHER = (Fernet.generate_key().decode() for _ in range(3))


def test_nothing_private_is_readable_and_keys_rotate(remote):
    def enqueue():
        jobs.tenant.set("hunter2-tenant")
        jobs.fails.enqueue("fails", secret="hunter2")
        return jobs.note.using(wait=600).enqueue("distant", secret="hunter2")

    jobs.note.enqueue("from before the keys")
    remote.configure(keys=[OLD])
    copy_context().run(enqueue)
    remote.configure(keys=[NEW, OLD])
    log = remote.drain().log

    [parked] = remote.parked()
    assert remote.marks() == ["from before the keys", "fails"]
    assert "run 1 went wrong" in log
    assert (parked.job, str(parked.error), parked.error.traceback) == (jobs.fails.name, "ValueError: (encrypted)", "")
    [distant] = waiting(remote.adapter)
    stored = parked.dumps() + distant.dumps().encode()  # RabbitMQ shows no more than its messages
    assert b"hunter2" not in stored + (b"" if raw.broker(remote) == "amqp" else raw.everything(remote))

    remote.configure(keys=[NEW])  # what was stored again has the newest key
    shown = remote.report("failed", "show", parked.id)
    assert ("hunter2" in shown["arguments"], "in _follow" in shown["traceback"]) == (True, True)


def test_a_job_whose_key_is_missing_is_parked_whole_and_runs_once_it_is_back(make_site):
    site = make_site("huey+sqlite")
    site.configure(keys=[OLD])
    jobs.note.enqueue("secret")
    for keys in ([OTHER], []):
        site.configure(keys=keys)
        site.drain()
        assert (site.marks(), site.parked()[0].error.type) == ([], "MissingKey")
        site.command("failed", "retry", "--all")

    site.configure(keys=[OTHER, OLD])
    site.drain()
    assert (site.marks(), site.parked()) == (["secret"], [])


def test_progress_is_encrypted_too(make_site):
    site = make_site("huey+sqlite")
    site.configure(keys=[NEW], overrides={"*.stepped": {"retry": None}})
    jobs.stepped.enqueue()
    site.drain()
    assert b"kept" not in site.parked()[0].payload
    assert b'"kept"' in Fernet(NEW).decrypt(unijob.Envelope.loads(site.parked()[0].payload).sealed)


@pytest.mark.parametrize("keys", [["hunter2"], [None], None, ""])
def test_a_bad_key_is_refused_without_being_shown(keys):
    with pytest.raises(unijob.ConfigurationError, match="not a Fernet key") as caught:
        unijob.configure("inline://", keys=keys)
    assert "hunter2" not in str(caught.value)
