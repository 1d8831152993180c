"""One session for each run, opened when it is first needed."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from unijob._job.run import Run, current
from unijob._runtime import runtime
from unijob.contrib.sqlalchemy.installations import Installations
from unijob.contrib.sqlalchemy.transactions import forget_sessions
from unijob.errors import ConfigurationError

_of_this_run: ContextVar[dict[str, Any]] = ContextVar("unijob.sqlalchemy.sessions")
_owner: ContextVar[Run | None] = ContextVar("unijob.sqlalchemy.owner", default=None)


def session(name: str = "default") -> Session:
    """The session of this run, which its record arguments belong to. The job commits; the run's end closes it.

    A job that is called plainly, as in a test, has one for the length of that call.
    """
    found: Session = of_this_run(name)
    return found


def async_session(name: str = "default") -> AsyncSession:
    """The same as `session`, with the type that an `async_sessionmaker` gives."""
    found: AsyncSession = of_this_run(name)
    return found


def of_this_run(name: str) -> Any:
    installed = runtime[Installations].by_name
    if name not in installed:
        raise ConfigurationError(f"Nothing is installed as {name!r}; call unijob.contrib.sqlalchemy.install.")
    sessions = _of_this_run.get(None)
    if sessions is None:
        current()  # which raises outside a run
        raise ConfigurationError("The run's session is open only inside the hook that install() registered.")
    if name not in sessions:
        sessions[name] = installed[name].open_session()
    return sessions[name]


def close_plain(run: Run) -> Iterator[None]:
    sessions = _sessions_for(run)
    try:
        yield
    finally:
        _close_plain(sessions)


async def close_async(run: Run) -> AsyncIterator[None]:
    sessions = _sessions_for(run)
    try:
        yield
    finally:
        await _close_async(sessions)


@contextmanager
def for_a_plain_call() -> Iterator[dict[str, Any]]:
    """Gives the sessions that are the call's own to close. One inside a run shares the run's."""
    sessions: dict[str, Any] = {}
    if _of_this_run.get(None) is not None:
        yield sessions
        return
    token = _of_this_run.set(sessions)
    try:
        yield sessions
    finally:
        _of_this_run.reset(token)
        _close_plain(sessions)


@asynccontextmanager
async def for_an_awaited_call() -> AsyncIterator[None]:
    with for_a_plain_call() as sessions:
        try:
            yield
        finally:
            await _close_async(sessions)


def _close_plain(sessions: dict[str, Any]) -> None:
    for each in sessions.values():
        if isinstance(each, Session):
            each.close()


async def _close_async(sessions: dict[str, Any]) -> None:
    for each in sessions.values():
        if not isinstance(each, Session):
            await each.close()


def _sessions_for(run: Run) -> dict[str, Any]:
    if _owner.get() is not run:  # an inline job starts with a copy of its caller's context
        _owner.set(run)
        _of_this_run.set({})
        forget_sessions()
    return _of_this_run.get()
