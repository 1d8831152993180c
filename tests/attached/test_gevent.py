import os

from msgspec import Raw

from unijob_contract import journal
from unijob_contract.jobs import note

APP = """
import asyncio, time

import django.conf, django.db, unijob
from hosts.celery_host import app
from unijob_contract import journal

django.conf.settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})

def query(mark):
    with django.db.connection.cursor() as cursor:
        journal.write_outside(mark, rows=cursor.execute("select 1").fetchall())

@unijob.job(name="waits")
async def waits():
    journal.write("waiting")
    while "host's task" not in journal.marks():
        await asyncio.sleep(0.01)
    plain.enqueue()

@unijob.job(name="plain")
def plain():
    query("plain job")

@app.task(name="hosts")
def hosts():
    asyncio.run(asyncio.sleep(0.01))
    query("host's task")
"""


def test_an_async_job_keeps_its_loop_from_the_other_greenlets(make_site, own_hooks):
    site = make_site("attached-celery+redis", tuning={"flags": ["-P", "gevent", "-c", "4", "-I", "green"]})
    (site.folder / "green.py").write_text(APP)
    site.adapter.send([note.prepare(1).envelope().replace(job="waits", arguments=Raw(b"[[],{}]"))])
    site.start(PYTHONPATH=os.pathsep.join([str(site.folder), os.environ["PYTHONPATH"]]))
    site.wait("waiting")
    site.host.app.send_task("hosts")

    site.wait("plain job")
    assert journal.marks() == ["waiting", "host's task", "plain job"]
