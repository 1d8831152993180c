def test_a_sound_set_up_passes_live_and_leaves_nothing(remote):
    remote.start_idle()
    report = remote.report("check", "--live", "--strict")
    assert (report["problems"], report["risks"]) == ([], [])
    assert report["worker"].startswith("unijob worker -A unijob_contract.jobs")
    assert remote.parked() == []


def test_a_redis_that_evicts_or_forgets_is_reported(make_site):
    site = make_site("huey+redis")
    client = site.server.client()
    client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru", "appendonly", "no")
    try:
        report = site.report("check", "--strict", code=1)
    finally:
        client.config_set("maxmemory", "0", "maxmemory-policy", "noeviction", "appendonly", "yes")
        site.until(lambda: not any(map(client.info().get, ["aof_rewrite_in_progress", "aof_rewrite_scheduled"])))
    assert ["appendonly yes" in report["risks"][0], "noeviction" in report["risks"][1]] == [True, True]


def test_an_override_that_matches_no_job_is_a_problem(make_site):
    site = make_site("huey+sqlite")
    site.configure(overrides={"jbos.*": {"timeout": 3}})
    report = site.report("check", code=1)
    assert report["problems"] == ["The override 'jbos.*' matches no job that is loaded."]
