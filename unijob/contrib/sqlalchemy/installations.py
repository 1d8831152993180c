"""What `install` has been given, and which of those a session belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from unijob._runtime import runtime
from unijob.contrib.sqlalchemy.outbox import Databases


@dataclass
class Installation:
    name: str
    source: Any
    """The sessionmaker or the engine."""
    session_class: type[Session]
    """The class of its sessions, which for an engine is `Session` itself."""
    engines: Callable[[], list[Engine]]
    open_session: Callable[[], Any]
    databases: Databases | None = None
    application: Any = None
    """Flask's latest application is kept alive here, since Flask-SQLAlchemy forgets one that is in no variable."""


@dataclass
class Installations:
    by_name: dict[str, Installation] = field(default_factory=dict)


def installation_of(session: Session) -> Installation | None:
    """That of the session's maker, or else that of the engine which the session is bound to."""
    own: Installation | None = getattr(session, "_unijob_installation", None)
    if own or session.bind is None:
        return own
    pool = session.bind.engine.pool  # an engine shares it with the copies that `execution_options` makes
    for installation in runtime[Installations].by_name.values():
        if installation.session_class is Session and installation.engines()[0].pool is pool:
            return installation
    return None
