"""Holding jobs until a session's transaction commits.

An explicit `begin()` always holds them. A transaction that began by itself does so once it has writes, since a mere
SELECT begins one too, and that is never committed.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from unijob._enqueue.commit import release
from unijob._enqueue.transactions import Finders, Pending, Transaction
from unijob._runtime import runtime
from unijob.contrib.sqlalchemy.joined import hold_on
from unijob.contrib.sqlalchemy.outbox import without_blocking
from unijob.contrib.sqlalchemy.writes import Writes

_used_here: ContextVar[tuple[weakref.ref[Session], ...]] = ContextVar("unijob.sqlalchemy.used", default=())


def watch(target: type[Session]) -> None:
    if _open_transactions not in runtime[Finders].transactions:
        runtime[Finders].transactions.append(_open_transactions)
    event.listen(target, "after_transaction_create", _begin)
    event.listen(target, "after_attach", lambda session, instance: note_use(session))
    event.listen(target, "do_orm_execute", lambda state: note_use(state.session))
    event.listen(target, "before_flush", lambda session, *_: note_use(session))
    event.listen(target, "after_begin", _watch_statements)
    event.listen(target, "before_commit", _before_commit)
    event.listen(target, "after_commit", lambda session: _state(session).committed.add(id(_innermost(session))))
    event.listen(target, "after_rollback", _note_rollback)
    event.listen(target, "after_transaction_end", _end)


def forget_sessions() -> None:
    _used_here.set(())


class _State:
    """What is known about a session's current transaction."""

    def __init__(self) -> None:
        self.pending: dict[int, list[Pending]] = {}  # by id: a transaction would keep its session alive
        self.committed: set[int] = set()
        self.writes: list[Writes] = []
        self.joined = self.committing = self.rolled_back = False


def _state(session: Session) -> _State:
    if "unijob" not in session.info:
        state = session.info["unijob"] = _State()
        weakref.finalize(session, _abandon, state)
    return session.info["unijob"]  # type: ignore[no-any-return]


def _abandon(state: _State) -> None:
    for jobs in state.pending.values() if not state.joined else ():
        for job in jobs:
            job.rolled_back()


def note_use(session: Session) -> None:
    others = [each for each in _used_here.get() if (other := each()) and other is not session]
    in_use = [each for each in others if (other := each()) and (other.in_transaction() or _outer_transaction(other))]
    _used_here.set((*in_use, weakref.ref(session)))


def _begin(session: Session, transaction: SessionTransaction) -> None:
    note_use(session)
    if transaction.parent is None:
        state, bind = _state(session), session.bind
        state.committing = state.rolled_back = False
        state.joined = isinstance(bind, Connection) and bind.in_transaction()
        state.joined &= session.join_transaction_mode != "control_fully"
        if databases := getattr(session, "_unijob_databases", None):
            databases()  # it may have been bound since it was installed


def _watch_statements(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    state = _state(session)
    if all(each.connection is not connection for each in state.writes):
        state.writes.append(Writes(connection))


def _outer_transaction(session: Session) -> Connection | None:
    """The connection whose transaction the session has joined. The session's own commit does not end that."""
    bind = session.bind
    joined = _state(session).joined or not session.in_transaction()
    return bind if isinstance(bind, Connection) and bind.in_transaction() and joined else None


def _open_transactions() -> Iterator[Transaction]:
    outer = []
    for reference in _used_here.get():
        if not (used := reference()):
            continue
        if connection := _outer_transaction(used):
            if connection not in outer:
                outer.append(connection)
                yield partial(_hold_on, connection, used)
        elif (transaction := _innermost(used)) and (
            transaction.origin is not SessionTransactionOrigin.AUTOBEGIN or _has_writes(used)
        ):
            yield partial(_hold, used)


def _has_writes(session: Session) -> bool:
    unflushed = session.new or session.deleted or any(map(session.is_modified, session.dirty))
    return bool(unflushed) or any(each.uncommitted() for each in _state(session).writes)


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _hold(session: Session, job: Pending) -> None:
    state = _state(session)
    state.pending.setdefault(id(_innermost(session)), []).append(job)
    if state.committing:  # a listener has enqueued it
        _write_own(session, [job])


def _hold_on(connection: Connection, session: Session, job: Pending) -> None:
    hold_on(connection, job, partial(_write, getattr(session, "_unijob_databases", None)))
    if session.in_transaction():  # the session's own rollback drops it too
        _hold(session, job)


def _before_commit(session: Session) -> None:
    state = _state(session)
    if not (session.in_nested_transaction() or state.joined):
        if jobs := state.pending.get(id(session.get_transaction())):
            session.flush()
            _write_own(session, jobs)
        state.committing = True


def _note_rollback(session: Session) -> None:
    _state(session).rolled_back |= not session.in_nested_transaction()


def _write_own(session: Session, jobs: Sequence[Pending]) -> None:
    """The rows go where the data goes. With writes in two databases, they cannot."""
    if not jobs or not (databases := getattr(session, "_unijob_databases", None)):
        return
    watched = _state(session).writes
    connections = [each.connection for each in watched if each.uncommitted()] or [each.connection for each in watched]
    with suppress(UnboundExecutionError):
        if len(connections := connections or [session.connection()]) == 1:
            _write(databases, connections[0], jobs)


def _write(databases: Any, connection: Connection, jobs: Sequence[Pending]) -> None:
    if outbox := jobs and databases and databases.of(connection):
        outbox.write(connection, jobs)


def _end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is not None and not transaction.nested:
        return  # a flush
    state, key = _state(session), id(transaction)
    jobs, committed = state.pending.pop(key, []), key in state.committed
    state.committed.discard(key)
    if transaction.parent is None:
        # In autocommit mode, what was flushed is saved however the session ends.
        committed |= any(each.autocommit and each.any for each in state.writes) and not state.rolled_back
        while state.writes:
            state.writes.pop().close()
        # Closing a joined session leaves the outer transaction alone, unless the session has a savepoint in it.
        if state.joined and (
            committed or not (state.rolled_back or session.join_transaction_mode == "create_savepoint")
        ):
            return
    if not committed:
        for job in jobs:
            job.rolled_back()
    elif transaction.parent is not None:
        state.pending.setdefault(id(_innermost(session)), []).extend(jobs)
    elif jobs:
        without_blocking(partial(release, jobs))
