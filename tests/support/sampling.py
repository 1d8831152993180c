"""Which set-ups a test runs on, when it asks for `site`, `waiting`, `remote` or `networked`.

The four Redis URLs share one engine, and so do the two on RabbitMQ. So a test runs on one URL for each broker, and
attached to one broker for each backend. `LINE_UPS` says which, for each file, so that the suite as a whole covers them
all. `--every-set-up` runs each test on all.
"""

from collections import defaultdict

FIXTURES = ("site", "waiting", "remote", "networked")

# Of the set-ups that are alike, a test gets the one that comes first here.
HUEY = "huey+redis celery+amqp attached-huey+sqlite attached-celery+redis attached-dramatiq+amqp"
RQ = "rq+redis dramatiq+amqp attached-rq+redis attached-huey+redis attached-celery+amqp attached-dramatiq+redis"
CELERY = "celery+redis dramatiq+amqp attached-celery+redis attached-huey+redis attached-dramatiq+redis"
DRAMATIQ = "dramatiq+redis celery+amqp attached-dramatiq+redis attached-huey+sqlite attached-celery+amqp"
SQLITE = "huey+sqlite celery+redis celery+amqp attached-celery+amqp attached-huey+redis attached-dramatiq+amqp"

LINE_UPS = {
    "brokers/test_crashes.py": RQ,
    "brokers/test_encryption.py": HUEY,
    "brokers/test_storage.py": DRAMATIQ,
    "measuring/test_check.py": CELERY,
    "unijob_contract/test_around.py": DRAMATIQ,
    "unijob_contract/test_delay.py": CELERY,
    "unijob_contract/test_failure.py": SQLITE,
    "unijob_contract/test_operating.py": RQ,
    "unijob_contract/test_queues.py": DRAMATIQ,
    "unijob_contract/test_running.py": HUEY,
    "unijob_contract/test_sending.py": CELERY,
    "unijob_contract/test_steps.py": RQ,
    "unijob_contract/test_timeout.py": CELERY,
}
FOR_ANY_OTHER_FILE = HUEY

# These check a backend's own message format or worker.
EVERYWHERE = {
    "test_a_job_runs_once_and_knows_its_run",
    "test_a_delay_is_never_early_and_at_most_2_s_late_in_any_zones",
    "test_with_no_rule_left_a_job_is_parked_with_its_traceback",
    "test_ten_priorities_in_order_and_equals_as_sent",
    "test_unreadable_messages_are_kept_and_the_jobs_behind_them_run",
    "test_finished_jobs_leave_nothing_behind",
}
# These check rules of the core, so one URL and one host are enough.
ONCE = {
    "test_a_fractional_timeout_is_raised_in_the_job",
    "test_a_job_does_not_make_its_worker_serve_the_queue_it_sends_to",
    "test_a_job_learns_of_a_signal_to_every_process",
    "test_a_job_that_kills_its_process_starts_five_times_and_spares_the_others",
    "test_a_job_that_runs_on_is_killed_before_its_retry_starts",
    "test_a_job_that_stays_unknown_for_half_an_hour_is_parked",
    "test_a_rule_moves_its_retries",
    "test_across_a_stop_every_item_is_handled_exactly_once",
    "test_across_a_kill_only_the_work_since_the_last_save_repeats",
    "test_an_async_job_is_told_too_and_may_clean_up",
    "test_an_old_name_runs_through_its_alias",
    "test_an_unknown_job_waits_for_a_worker_that_knows_it",
    "test_async_jobs_share_one_loop",
    "test_context_hooks_and_events",
    "test_fields_of_a_later_release_survive_retries_and_parking",
    "test_overrides_beat_the_decorator_and_using_beats_both",
    "test_retries_and_discards_make_exactly_the_stated_runs",
    "test_retries_wait_and_later_uses_no_attempt",
    "test_steps_keep_values_and_cursors_through_retries_and_isolation",
}

# These name their own set-ups, and are costly. Each runs on those that differ most.
ONLY = {
    "test_a_frozen_broker_stalls_one_commit_and_fails_none": "django",
    "test_a_full_redis_refuses_new_jobs_and_can_be_drained": "rq+redis dramatiq+redis attached-huey+redis",
    "test_a_kill_at_any_gap_loses_no_committed_job_and_sends_no_other": "sqlite-django postgresql-sqlalchemy",
    "test_a_short_chaos_run_loses_nothing": "dramatiq+redis celery+amqp",
    "test_an_interrupted_probe_leaves_the_broker_as_it_was": "rq+redis celery+amqp",
    "test_each_tick_is_enqueued_once_by_workers_and_schedulers_together": "redis postgresql",
    "test_no_window_holds_more_than_the_rate_and_others_pass": "huey+sqlite celery+amqp attached-celery+redis inline",
    "test_on_a_phone_the_page_keeps_its_place_and_never_looks_fresher_than_it_is": "huey+sqlite",
    "test_slow_transactions_lose_and_duplicate_nothing": "sqlalchemy",
    "test_the_fastapi_notes": "postgresql",
    "test_what_is_not_selected_keeps_its_place_and_its_time": "huey+sqlite rq+redis celery+amqp attached-huey+redis",
}


def sample(items):
    """Leave out the repeats."""
    items = [item for item in items if not _is_left_out_by_name(item)]
    chosen = set()
    alike = defaultdict(dict)
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        set_up = next((params.pop(fixture) for fixture in FIXTURES if fixture in params), None)
        test = item.originalname
        if set_up and test not in EVERYWHERE:
            file = f"{item.path.parent.name}/{item.path.name}"
            alike[file, test, repr(params), _kind(test, set_up)][set_up] = item
        elif test not in ONCE:  # the example adapter has the whole contract suite, and need not repeat those
            chosen.add(item)
    for (file, *_), by_set_up in alike.items():
        preferred = [name for name in LINE_UPS.get(file, FOR_ANY_OTHER_FILE).split() if name in by_set_up]
        chosen.add(by_set_up[(preferred or list(by_set_up))[0]])
    return [item for item in items if item in chosen]


def _is_left_out_by_name(item):
    if item.originalname not in ONLY or not hasattr(item, "callspec"):
        return False
    return item.callspec.id not in ONLY[item.originalname].split()


def _kind(test, set_up):
    """What this set-up has in common with those that can stand in for it."""
    backend, _, broker = set_up.partition("+")
    attached = set_up.startswith("attached-")
    if not broker:  # inline and thread
        return set_up
    if test in ONCE:
        return "attached" if attached else "URL"
    return backend if attached else broker
