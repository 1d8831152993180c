"""The same small application as `on_django`. DATABASE is a URL."""

import os
from contextlib import contextmanager
from contextvars import ContextVar

from sqlalchemy import create_engine, event, text
from sqlalchemy.orm import sessionmaker

from unijob.contrib.sqlalchemy import install

if os.environ.get("UNIJOB_URL"):
    import unijob_contract.configured  # noqa: F401

install(Session := sessionmaker(create_engine(os.environ["DATABASE"])))
install(Replica := sessionmaker(create_engine(os.environ["DATABASE"])), name="replica", outbox=False)
current = ContextVar("session")
replica = Replica.begin


def set_up():
    pass


@contextmanager
def atomic(before_the_send=lambda: None):
    with Session.begin() as session:
        current.set(session)
        event.listen(session, "after_commit", lambda session: session.in_nested_transaction() or before_the_send())
        yield


def savepoint():
    return current.get().begin_nested()


def execute(sql):
    current.get().execute(text(sql))
