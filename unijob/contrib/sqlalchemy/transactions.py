"""Holding jobs until a transaction that has writes commits."""

import re
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from unijob._enqueue import transactions
from unijob._enqueue.aenqueue import to_thread
from unijob._enqueue.bulk import release
from unijob._runtime import runtime

_WRITES = re.compile(
    r"\b(insert|delete|merge|create|alter|drop|truncate|call|copy|replace)\b|(?<!for )(?<!key )\bupdate\b", re.I
)
_READS = re.compile(r"[\s(]*(select|show|explain|pragma|set|savepoint|release|rollback|begin)\b", re.I)

_used_here: ContextVar[tuple[weakref.ref[Session], ...]] = ContextVar("unijob.sqlalchemy.used", default=())


def watch(target: type[Session]) -> None:
    if _open_transactions not in runtime[transactions.Finders].transactions:
        runtime[transactions.Finders].transactions.append(_open_transactions)
    event.listen(target, "after_transaction_create", lambda session, transaction: note_use(session))
    event.listen(target, "after_attach", lambda session, instance: note_use(session))
    event.listen(target, "do_orm_execute", lambda state: note_use(state.session))
    event.listen(target, "before_flush", lambda session, *_: note_use(session))
    event.listen(target, "after_begin", _watch_statements)
    event.listen(target, "after_commit", _note_commit)
    event.listen(target, "after_transaction_end", _end)


def forget_sessions() -> None:
    _used_here.set(())


class _State:
    """What is known about a session's current transaction."""

    def __init__(self) -> None:
        self.wrote = False
        self.committed: set[int] = set()
        self.pending: dict[int, list[transactions.Pending]] = {}  # by id: a transaction would keep its session alive
        self.watched: list[Any] = []

    def see(self, connection: Any, cursor: Any, statement: str, *rest: object) -> None:
        self.wrote = self.wrote or (not _READS.match(statement) and bool(_WRITES.search(statement)))


def _state(session: Session) -> _State:
    if "unijob" not in session.info:
        state = session.info["unijob"] = _State()
        weakref.finalize(session, _abandon, state.pending)
    return session.info["unijob"]  # type: ignore[no-any-return]


def _abandon(pending: dict[Any, list[transactions.Pending]]) -> None:
    for jobs in pending.values():
        for job in jobs:
            job.rolled_back()


def note_use(session: Session) -> None:
    used = [each for each in _used_here.get() if (other := each()) and other is not session and other.in_transaction()]
    _used_here.set((*used, weakref.ref(session)))


def _watch_statements(session: Session, transaction: SessionTransaction, connection: Any) -> None:
    state = _state(session)
    if connection not in state.watched:
        state.watched.append(connection)
        event.listen(connection, "before_cursor_execute", state.see)


def _open_transactions() -> Iterator[transactions.Transaction]:
    for reference in _used_here.get():
        used = reference()
        # A mere SELECT opens a transaction too, and that one is never committed.
        if used and used.in_transaction() and (_state(used).wrote or _has_unflushed(used)):
            yield partial(_hold, used)


def _has_unflushed(session: Session) -> bool:
    return bool(session.new or session.deleted or any(map(session.is_modified, session.dirty)))


def _innermost(session: Session) -> SessionTransaction | None:
    return session.get_nested_transaction() or session.get_transaction()


def _hold(session: Session, pending: transactions.Pending) -> None:
    _state(session).pending.setdefault(id(_innermost(session)), []).append(pending)


def _note_commit(session: Session) -> None:
    _state(session).committed.add(id(_innermost(session)))


def _end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is not None and not transaction.nested:
        return  # a flush
    state, key = _state(session), id(transaction)
    jobs, committed = state.pending.pop(key, []), key in state.committed
    state.committed.discard(key)
    if transaction.parent is None:
        state.wrote = False
        while state.watched:
            event.remove(state.watched.pop(), "before_cursor_execute", state.see)
    if not committed:
        _abandon({key: jobs})
    elif transaction.parent is not None:
        state.pending.setdefault(id(_innermost(session)), []).extend(jobs)
    elif jobs and in_greenlet():
        await_only(to_thread(partial(release, jobs)))
    else:
        release(jobs)
