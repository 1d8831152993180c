"""Statements on the table in which Huey keeps ready tasks on SQLite. `PUSH` takes a queue, a message and a priority."""

SCHEMA = [
    "create table if not exists task (id integer not null primary"
    " key, queue text not null, data blob not null, priority real not null default 0.0)",
    "create index if not exists task_queue_priority_id on task (queue, priority desc, id)",
]
FIRST = "select id, priority, cast(data as blob) from task where queue = ? order by priority desc, id limit 1"
PUSH = "insert into task (queue, data, priority) values (?, ?, ?)"
PUSH_TO_FRONT = "insert into task values ((select min(id) - 1 from task), ?, ?, ?)"
DELETE = "delete from task where id = ?"


def queues_in(table: str) -> str:
    """A query for the queues that have rows in a table. It hops along the index, where `distinct` reads every row."""
    return f"""select name from (
        with recursive names(name) as (
            select min(queue) from {table}
            union all
            select (select min(queue) from {table} where queue > name) from names where name is not null
        )
        select name from names where name is not null
    )"""
