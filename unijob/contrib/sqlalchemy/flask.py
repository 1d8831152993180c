"""Flask-SQLAlchemy, whose engines belong to an application, and whose session belongs to an application context."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import sessionmaker

from unijob._job.run import Run
from unijob._runtime import runtime
from unijob.contrib.sqlalchemy.compat import flask_engines
from unijob.contrib.sqlalchemy.installations import Installations


def is_extension(given: object) -> bool:
    package = sys.modules.get("flask_sqlalchemy")
    return package is not None and isinstance(given, package.SQLAlchemy)


def extension_of(maker: object) -> Any:
    """The `SQLAlchemy` object that made this sessionmaker, or None."""
    db = maker.kw.get("db") if isinstance(maker, sessionmaker) else None
    return db if is_extension(db) else None


def application_of(db: Any) -> Any:
    """The current one, as for an inline job. A worker has none, and gets the one that was set up last."""
    flask, applications = sys.modules["flask"], list(flask_engines(db))
    if flask.has_app_context():
        for application in applications:
            if flask.current_app == application:
                return application
    return applications[-1] if applications else None


def engines_of(db: Any) -> dict[str | None, Engine]:
    """By bind key."""
    return flask_engines(db).get(application_of(db), {})


def in_an_application_context(run: Run) -> Iterator[None]:
    """Each run gets a new one, as a request does, and so a `db.session` of its own."""
    extensions = [extension_of(each.source) for each in runtime[Installations].by_name.values()]
    applications = dict.fromkeys(application_of(db) for db in extensions if db is not None)
    with ExitStack() as entered:
        for application in applications:
            if application is not None:
                entered.enter_context(application.app_context())
        yield
