"""The same small application as `on_sqlalchemy`. DATABASE is a URL."""

import json
import os
from contextlib import contextmanager

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from sqlalchemy import make_url

at = make_url(os.environ["DATABASE"])
place = {"NAME": at.database, "HOST": at.host, "PORT": at.port, "USER": at.username, "PASSWORD": at.password}
database = {"ENGINE": f"django.db.backends.{'postgresql' if at.host else 'sqlite3'}", **place}
options = json.loads(os.environ["TEST_OPTIONS"]) if "TEST_OPTIONS" in os.environ else {}
settings.configure(
    INSTALLED_APPS=["unijob.contrib.django"],
    DATABASES={"default": database, "replica": dict(database)},
    **{"UNIJOB": options} if os.environ.get("UNIJOB_URL") else {},
)
django.setup()


def set_up():
    call_command("migrate", verbosity=0)


@contextmanager
def atomic(before_the_send=lambda: None):
    with transaction.atomic():
        transaction.on_commit(before_the_send)
        yield


savepoint = transaction.atomic


def replica():
    return transaction.atomic("replica")


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
