"""What `unijob check` says of a host."""

CARRIES = """
import contextvars, unijob

unijob.carry(contextvars.ContextVar("request"))

@unijob.job(debounce=unijob.Debounce(5))
def reindex(): ...

@unijob.job(debounce=unijob.Debounce(5))
def recount(): ...
"""


def test_it_names_the_keys_that_hueys_redis_user_lacks(make_site):
    site = make_site("attached-huey+redis")
    client = site.server.client()
    client.execute_command("ACL", "SETUSER", "only-huey", "on", ">secret", "+@all", "~huey.*")
    site.url = f"redis://only-huey:secret@{site.url.partition('@')[2]}"
    try:
        site.configure(overrides={"*": {"queue": "default"}})
        problems = site.report("check", code=1)["problems"]
        problem = " ".join(line for line in problems if "needs the keys" in line)
    finally:
        client.execute_command("ACL", "DELUSER", "only-huey")
    assert problem.count("unijob-store:format") == 1
    assert "unijob-attached.huey" in problem
    assert "huey.redis" not in problem


def test_it_asks_once_what_a_carried_value_means(make_site):
    site = make_site("huey+sqlite", app="carries")
    (site.folder / "carries.py").write_text(CARRIES)
    [question] = site.report("check")["risks"]
    assert "carried value 'request'" in question
