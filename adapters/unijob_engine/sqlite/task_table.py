"""Statements on the table in which Huey keeps ready tasks on SQLite. `PUSH` takes a queue, a message and a priority."""

FIRST = "select id, priority, cast(data as blob) from task where queue = ? order by priority desc, id limit 1"
PUSH = "insert into task (queue, data, priority) values (?, ?, ?)"
PUSH_TO_FRONT = "insert into task values ((select min(id) - 1 from task), ?, ?, ?)"
DELETE = "delete from task where id = ?"
