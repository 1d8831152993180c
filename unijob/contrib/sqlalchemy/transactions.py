"""Holding jobs until a session's transaction commits.

An explicit `begin()` always holds them. A transaction that began by itself does so once it has writes, since a mere
SELECT begins one too, and that is never committed.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from sqlalchemy import Connection, event
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from unijob._enqueue.commit import release
from unijob._enqueue.transactions import Finders, Pending, Transaction
from unijob._runtime import runtime
from unijob.contrib.sqlalchemy.compat import around_commit, has_unflushed_changes
from unijob.contrib.sqlalchemy.installations import installation_of
from unijob.contrib.sqlalchemy.joined import hold_on
from unijob.contrib.sqlalchemy.outbox import Databases, without_blocking
from unijob.contrib.sqlalchemy.writes import Writes

_used_here: ContextVar[tuple[weakref.ref[Session], ...]] = ContextVar("unijob.sqlalchemy.used", default=())
_watched: weakref.WeakSet[type] = weakref.WeakSet()


def watch(target: type[Session]) -> None:
    """Listen to the sessions of this class. For `Session` itself, that is to those of the installed engines."""
    if _open_transactions not in runtime[Finders].transactions:
        runtime[Finders].transactions.append(_open_transactions)
    if any(each in _watched for each in target.__mro__ if each is not Session or target is Session):
        return
    _watched.add(target)
    listeners: dict[str, Callable[..., object]] = {
        "after_transaction_create": _begin,
        "after_attach": lambda session, instance: note_use(session),
        "before_flush": lambda session, context, instances: note_use(session),
        "after_begin": _watch_statements,
        "before_commit": _before_commit,
        "after_commit": _note_commit,
        "after_rollback": _note_rollback,
        "after_transaction_end": _end,
    }

    def is_ours(session: Session) -> bool:
        if target is not Session:
            return True
        has_its_own_listeners = any(each in _watched for each in type(session).__mro__ if each is not Session)
        return not has_its_own_listeners and installation_of(session) is not None

    def pass_on(listener: Callable[..., object], session: Session, *details: object) -> None:
        if is_ours(session):
            listener(session, *details)

    for name, listener in listeners.items():
        event.listen(target, name, partial(pass_on, listener))
    event.listen(target, "do_orm_execute", lambda state: pass_on(note_use, state.session))


def forget_sessions() -> None:
    _used_here.set(())


class _State:
    """What is known about a session's current transaction."""

    def __init__(self) -> None:
        self.pending: dict[int, list[Pending]] = {}  # by id: a transaction would keep its session alive
        self.committed: set[int] = set()
        self.writes: list[Writes] = []
        self.joined = False
        """Whether it is part of a connection's own transaction."""
        self.committing = False
        self.rolled_back = False
        self.still_to_commit: list[Connection] = []
        """Of a commit that is under way, where it has writes in several databases."""


def _state(session: Session) -> _State:
    if "unijob" not in session.info:
        state = session.info["unijob"] = _State()
        weakref.finalize(session, _abandon, state)
    return session.info["unijob"]  # type: ignore[no-any-return]


def _abandon(state: _State) -> None:
    if state.joined:  # its jobs wait for the connection
        return
    for jobs in state.pending.values():
        for job in jobs:
            job.rolled_back()


def note_use(session: Session) -> None:
    """Make it one of this thread's or task's sessions, and forget those that have ended."""
    in_use = []
    for reference in _used_here.get():
        other = reference()
        if other is not None and other is not session and (other.in_transaction() or _outer_transaction(other)):
            in_use.append(reference)
    _used_here.set((*in_use, weakref.ref(session)))


def _begin(session: Session, transaction: SessionTransaction) -> None:
    note_use(session)
    if transaction.parent is None:
        state, bind = _state(session), session.bind
        state.committing = state.rolled_back = False
        has_an_outer = isinstance(bind, Connection) and bind.in_transaction()
        state.joined = has_an_outer and session.join_transaction_mode != "control_fully"
        if databases := _databases_of(session):
            databases()  # it may have been bound anew since it was installed


def _databases_of(session: Session) -> Databases | None:
    installation = installation_of(session)
    return installation.databases if installation else None


def _watch_statements(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    state = _state(session)
    if all(each.connection is not connection for each in state.writes):
        state.writes.append(Writes(connection))


def _outer_transaction(session: Session) -> Connection | None:
    """The connection whose transaction the session has joined. The session's own commit does not end that."""
    bind = session.bind
    if not (isinstance(bind, Connection) and bind.in_transaction()):
        return None
    if _state(session).joined or not session.in_transaction():
        return bind
    return None  # the connection's transaction is the session's own


def _open_transactions() -> Iterator[Transaction]:
    outer = []
    for reference in _used_here.get():
        session = reference()
        if session is None:
            continue
        connection = _outer_transaction(session)
        if connection is None:
            if _holds_jobs(session):
                yield partial(_hold, session)
        elif connection not in outer:
            outer.append(connection)
            yield partial(_hold_on, connection, session)


def _holds_jobs(session: Session) -> bool:
    transaction = _innermost(session)
    if transaction is None:
        return False
    if transaction.origin is not SessionTransactionOrigin.AUTOBEGIN:
        return True
    writes = _state(session).writes
    return has_unflushed_changes(session) or any(each.uncommitted() for each in writes)


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _hold(session: Session, job: Pending) -> None:
    state = _state(session)
    state.pending.setdefault(id(_innermost(session)), []).append(job)
    if state.committing:  # a listener has enqueued it
        _write_own(session, [job])


def _hold_on(connection: Connection, session: Session, job: Pending) -> None:
    hold_on(connection, job, partial(_write, _databases_of(session)))
    if session.in_transaction():  # the session's own rollback drops it too
        _hold(session, job)


def _before_commit(session: Session) -> None:
    state = _state(session)
    if not (session.in_nested_transaction() or state.joined):
        if jobs := state.pending.get(id(session.get_transaction())):
            session.flush()
            _write_own(session, jobs)
        state.committing = True


def _note_commit(session: Session) -> None:
    _state(session).committed.add(id(_innermost(session)))


def _note_rollback(session: Session) -> None:
    if not session.in_nested_transaction():
        _state(session).rolled_back = True


def _write_own(session: Session, jobs: Sequence[Pending]) -> None:
    """The rows go where the data goes. With writes in several databases, they go into the one that commits last."""
    databases = _databases_of(session)
    if not (jobs and databases):
        return
    watched = _state(session).writes
    connections = [each.connection for each in watched if each.uncommitted()] or [each.connection for each in watched]
    if len(connections) > 1 and not session.twophase:  # in two phases, they all commit as one
        _write_at_the_last_commit(session, databases, connections)
        return
    with suppress(UnboundExecutionError):
        _write(databases, connections[0] if connections else session.connection(), jobs)


def _write_at_the_last_commit(session: Session, databases: Databases, connections: list[Connection]) -> None:
    """A session commits its connections in no fixed order."""
    state = _state(session)
    jobs = state.pending[id(session.get_transaction())]
    state.still_to_commit = remaining = list(connections)

    def before(connection: Connection) -> None:
        if state.still_to_commit is remaining and connection in remaining:
            remaining.remove(connection)
            if not remaining:
                _write(databases, connection, jobs)

    for connection in connections:
        around_commit(connection, partial(before, connection), lambda: None)


def _write(databases: Databases | None, connection: Connection, jobs: Sequence[Pending]) -> None:
    if jobs and databases and (outbox := databases.of(connection)):
        outbox.write(connection, jobs)


def _end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is not None and not transaction.nested:
        return  # a flush
    state, key = _state(session), id(transaction)
    jobs, committed = state.pending.pop(key, []), key in state.committed
    state.committed.discard(key)
    if transaction.parent is None:
        # In autocommit mode, what was flushed is saved however the session ends.
        if not state.rolled_back and any(each.autocommit and each.has_written for each in state.writes):
            committed = True
        state.still_to_commit = []
        while state.writes:
            state.writes.pop().close()
        # Closing a joined session leaves the outer transaction alone, unless the session has a savepoint in it.
        undone = state.rolled_back or session.join_transaction_mode == "create_savepoint"
        if state.joined and (committed or not undone):
            return
    if not committed:
        for job in jobs:
            job.rolled_back()
    elif transaction.parent is not None:
        state.pending.setdefault(id(_innermost(session)), []).extend(jobs)
    elif jobs:
        without_blocking(partial(release, jobs))
