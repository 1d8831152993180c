-- What unijob adds to Procrastinate's schema.

create table failed_jobs (
    id bigint primary key generated always as identity,
    queue_name text not null,
    job_id text,
    record bytea not null
);
create index on failed_jobs (queue_name);
create index on failed_jobs (job_id);

-- Procrastinate's own fetch reads past the jobs of all other queues. After a burst into a table that was empty when it
-- was last analyzed, it takes seconds for one job. So the two functions below read these indexes instead, and their
-- settings leave the planner no other way. The indexes that only served that fetch are dropped.
create index unijob_ready on procrastinate_jobs (queue_name, priority desc, id) where status = 'todo' and priority >= 0;
create index unijob_delayed on procrastinate_jobs (queue_name, scheduled_at) where status = 'todo' and priority < 0;
drop index if exists procrastinate_jobs_priority_idx_v1, procrastinate_jobs_id_lock_idx_v1;

-- Delete the worker's finished job, if any, and give it the most urgent job of the first of these queues that has one.
create function unijob_finish_and_fetch_v1(worker bigint, finished bigint, queues text[])
    returns setof procrastinate_jobs
    language plpgsql
    set enable_seqscan = off set enable_sort = off set jit = off
as $$
declare
    queue text;
begin
    if finished is not null then
        delete from procrastinate_jobs where id = finished and status = 'doing' and worker_id = worker;
    end if;
    foreach queue in array queues loop
        return query
            update procrastinate_jobs set status = 'doing', worker_id = worker
            where id = (
                select id from procrastinate_jobs where queue_name = queue and status = 'todo' and priority >= 0
                order by priority desc, id limit 1 for update skip locked
            )
            returning *;
        exit when found;
    end loop;
end;
$$;

-- Give the delayed jobs that are due their real priority, and tell whether any job of these queues is ready.
create function unijob_promote_and_look_v1(queues text[], due_by timestamptz, raise_by integer)
    returns boolean
    language plpgsql
    set enable_seqscan = off set enable_sort = off set jit = off
as $$
declare
    queue text;
    any_is_ready boolean = false;
    promoted integer;
    room integer = 2000;  -- so that one call is quick, however many are due
begin
    foreach queue in array queues loop
        update procrastinate_jobs set priority = priority + raise_by
        where id = any(array(
            select id from procrastinate_jobs
            where queue_name = queue and status = 'todo' and priority < 0 and scheduled_at <= due_by
            order by scheduled_at limit room for update skip locked
        ));
        get diagnostics promoted = row_count;
        room = room - promoted;
        if not any_is_ready then
            perform from procrastinate_jobs where queue_name = queue and status = 'todo' and priority >= 0
                order by priority desc, id limit 1;
            any_is_ready = found;
        end if;
    end loop;
    return any_is_ready;
end;
$$;
