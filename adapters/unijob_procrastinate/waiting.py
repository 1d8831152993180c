"""Counting, reading and moving the jobs that wait."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from unijob.adapter import Choose, Counts, Envelope, Move, Waiting
from unijob_procrastinate.database import Database
from unijob_procrastinate.mapping import DELAYED, Namespace

_PAGE = 500
_PAGE_BYTES = 8_000_000
_LOWEST_ID, _HIGHEST_ID = -(2**63), 2**63 - 1

_IS_DELAYED = "coalesce(scheduled_at > %(now)s, false)"
_MESSAGE = "coalesce(args->>'envelope', args::text)"

_COUNTS = f"""
    select queue.full_name, jobs.*, (select count(*) from unijob.failed_jobs where queue_name = queue.full_name)
    from unnest(%(stored_names)s::text[], %(full_names)s::text[]) as queue(stored_name, full_name), lateral (
        select
            count(*) filter (where status = 'todo' and not {_IS_DELAYED}),
            count(*) filter (where status = 'todo' and {_IS_DELAYED}),
            count(*) filter (where status = 'doing')
        from unijob.procrastinate_jobs where queue_name = queue.stored_name
    ) as jobs
"""
_ANY_DUE_OR_RUNNING = f"""
    select from unijob.procrastinate_jobs
    where queue_name = any(%(names)s) and (status = 'doing' or status = 'todo' and not {_IS_DELAYED}) limit 1
"""
_FULL_NAMES = """
    select coalesce(args->>'queue', queue_name) from unijob.procrastinate_jobs
    where id in (select min(id) from unijob.procrastinate_jobs group by queue_name)
    union select queue_name from unijob.failed_jobs
"""
# A job that went to the front has the negative of its id.
_HEADS = f"""
    with ready as (
        select id, scheduled_at from unijob.procrastinate_jobs
        where queue_name = %(name)s and status = 'todo' and not {_IS_DELAYED}
    )
    select {_MESSAGE} from unijob.procrastinate_jobs where id in (
        (select id from ready where scheduled_at is null order by abs(id) limit 1),
        (select id from ready order by scheduled_at limit 1)
    )
"""
_LAST_ID = "select max(id) from unijob.procrastinate_jobs"
_TAKE = "delete from unijob.procrastinate_jobs where id = any(%s) and status = 'todo' returning id"


def _page_query(condition: str, rank: str) -> str:
    """Give a query for the next waiting jobs in the order of `rank`. Large ones make the page shorter."""
    return f"""
        select rank, id, {_MESSAGE}, {_IS_DELAYED} from (
            select *, sum(size) over (order by rank, id) - size as bytes_before from (
                select {rank} as rank, id, args, scheduled_at, pg_column_size(args) as size
                from unijob.procrastinate_jobs
                where queue_name = %(name)s and status = 'todo' and {condition}
                    and ({rank}, id) > (%(rank)s, %(id)s) and id <= %(last_id)s
                order by rank, id limit {_PAGE}
            ) as page
        ) as measured
        where bytes_before < {_PAGE_BYTES} order by rank, id
    """


_READY = _page_query(f"not {_IS_DELAYED}", rank=f"-mod(priority + {DELAYED}, {DELAYED})")
_DELAYED = _page_query(_IS_DELAYED, rank="extract(epoch from scheduled_at)")
_AS_SENT = _page_query("true", rank="id")  # a job that falls due meanwhile keeps its place in this order


class WaitingJobs:
    def __init__(self, database: Database, namespace: Namespace) -> None:
        self._database = database
        self._namespace = namespace

    def full_names(self) -> list[str]:
        """Name the queues of every namespace."""
        return [name for (name,) in self._database.read(_FULL_NAMES)]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        values = {
            "stored_names": [self._namespace.stored_name(queue) for queue in queues],
            "full_names": [self._namespace.full_name(queue) for queue in queues],
            "now": datetime.now(UTC),
        }
        found = {name: Counts(*numbers) for name, *numbers in self._database.read(_COUNTS, values)}
        return {queue: found.get(self._namespace.full_name(queue), Counts(0, 0, 0, 0)) for queue in queues}

    def any_due_or_running(self, queues: Sequence[str]) -> bool:
        values = {"names": [self._namespace.stored_name(queue) for queue in queues], "now": datetime.now(UTC)}
        return bool(self._database.read(_ANY_DUE_OR_RUNNING, values))

    def heads(self, queue: str) -> list[Waiting]:
        values = {"name": self._namespace.stored_name(queue), "now": datetime.now(UTC)}
        return [Waiting(queue, message) for (message,) in self._database.read(_HEADS, values)]

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        for page in self._pages(_DELAYED if delayed else _READY, queue):
            yield from page.values()

    def sweep(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        rows = self._database.read(_LAST_ID)
        last_id = rows[0][0] if rows else None
        if last_id is None:
            return
        for queue in queues:
            for page in self._pages(_AS_SENT, queue, last_id):
                chosen = {}
                for id, waiting in page.items():
                    if envelope := choose(waiting):
                        chosen[id] = envelope
                if chosen:
                    self._move(chosen, move)

    def _move(self, chosen: dict[int, Envelope], move: Move) -> None:
        """Workers pass over the rows while this transaction is open. They are back if it fails, or is killed."""
        with self._database.connection() as db, db.transaction():
            taken = {id for (id,) in db.execute(_TAKE, [list(chosen)])}
            move([envelope for id, envelope in chosen.items() if id in taken])

    def _pages(self, query: str, queue: str, last_id: int = _HIGHEST_ID) -> Iterator[dict[int, Waiting]]:
        values = {"name": self._namespace.stored_name(queue), "now": datetime.now(UTC), "last_id": last_id}
        after = {"rank": _LOWEST_ID, "id": _LOWEST_ID}
        while rows := self._database.read(query, {**values, **after}):
            yield {id: Waiting(queue, message, delayed=is_delayed) for _, id, message, is_delayed in rows}
            last_rank, last_seen, *_ = rows[-1]
            after = {"rank": last_rank, "id": last_seen}
