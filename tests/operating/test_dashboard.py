"""The dashboard's guard and its pages, without a browser."""

import asyncio
import re
import sys

import httpx
import pytest
from fastapi import FastAPI

import unijob
import unijob.dashboard
from operating.visiting import HERE, client
from support import raw
from unijob._dashboard.standalone import with_token
from unijob._serialization.envelope import new_id
from unijob.adapter import Failure, Parked
from unijob_contract import jobs

MARKUP = "<script>alert(1)</script>"


def park(site, job=jobs.note, error="ValueError"):
    envelope = job.prepare("hunter2").envelope()
    site.adapter.park(Parked.of(envelope, Failure(error, MARKUP, MARKUP)))
    return envelope


def every_route(id):
    """As methods, paths and forms. A new route is covered by itself."""
    for rule in unijob.dashboard.wsgi(authorize=bool).url_map.iter_rules():
        choices = re.search(r"<any\((.*)\):\w+>", rule.rule)
        paths = [rule.rule.replace(choices[0], each) for each in choices[1].split(", ")] if choices else [rule.rule]
        form = {"id": id, "queue": "default", "name": "nightly", "ticket": new_id(), "confirmed": "yes"}
        for path in paths:
            yield "POST" if "POST" in rule.methods else "GET", path.replace("<path:filename>", "dashboard.css"), form


@pytest.fixture
def site(make_site, own_hooks):
    unijob.schedule("nightly", jobs.note.prepare("hunter2"), cron="0 0 * * *")
    return make_site("huey+sqlite")


def test_a_stranger_gets_nothing_and_a_reader_or_another_origin_changes_nothing(site):
    id = park(site).id
    jobs.note.enqueue("hunter2")
    client().get("/")  # makes the store's tables
    before, readers = raw.everything(site), [client("read"), client(read_only=True)]
    for method, path, form in every_route(id):
        request = {
            "method": method,
            "query_string": {"id": id, "name": "nightly"} if "confirm" in path else {"id": id},
            "data": form,
        }
        for access in (False, None, "yes", 1):
            refused = client(access).open(path, headers=HERE, **request)
            assert (refused.status_code, refused.text) == (403, "You may not see this dashboard.\n")
        for answer in (reader.open(path, headers=HERE, **request) for reader in readers):
            assert answer.status_code == (200 if method == "GET" and "confirm" not in path else 403), path
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
            assert [text for text in (MARKUP, "hunter2", 'method="post"') if text in answer.text] == []
        for foreign in [
            {},
            {"Origin": "http://localhost:1"},
            {"Origin": "null"},
            HERE | {"Sec-Fetch-Site": "same-site"},
        ]:
            assert method == "GET" or client().open(path, headers=foreign, **request).status_code == 403
        assert method == "GET" or client().get(path, query_string=form).status_code == 405
    assert raw.everything(site) == before
    assert "hunter2" in client(show_arguments=True).get(f"/job?id={id}").text


def test_it_cannot_be_built_without_authorize():
    for build in (unijob.dashboard.wsgi, unijob.dashboard.asgi):
        with pytest.raises(TypeError):
            build()
        with pytest.raises(unijob.ConfigurationError):
            build(authorize=None)


def test_standalone_it_needs_its_token_and_its_own_host(site):
    app = with_token("secret", "127.0.0.1", ["jobs.example"], lambda: {"default": site.adapter})

    def status(path="/", **headers):
        return app.test_client().get(path, headers=headers).status_code

    assert [status(), status("/?token=wrong"), status("/metrics", Authorization="Bearer \xe9")] == [403] * 3
    assert [status("/?token=secret", Host=host) for host in ("rebound.example", "10.0.0.1:80")] == [403] * 2
    assert [status("/?token=secret", Host=host) for host in ("jobs.example", "[::1]:80", "127.0.0.1")] == [200] * 3
    assert status("/metrics", Authorization="Bearer secret") == 200
    visitor = app.test_client()
    assert "secret" not in visitor.get("/?token=secret").text
    assert visitor.get("/workers").status_code == 200


@pytest.mark.parametrize("given, header", [("jobs/", None), ("", "/jobs")])
def test_standalone_it_works_under_a_proxys_path_whether_or_not_that_is_taken_off(site, given, header):
    visitor = with_token("secret", "127.0.0.1", [], lambda: {"default": site.adapter}, given).test_client()
    headers = {"Authorization": "Bearer secret", **({"X-Forwarded-Prefix": header} if header else {})}
    for path, heading in [
        ("/", "Overview"),
        ("/jobs", "Overview"),
        ("/jobs/ready", "Ready jobs"),
        ("/jobs/jobs/ready", "Ready jobs"),
    ]:
        page = visitor.get(path, headers=headers).text
        assert f"<h1>{heading}</h1>" in page
        assert 'href="/jobs/workers"' in page
    assert "elsewhere" not in visitor.get("/", headers=headers | {"X-Forwarded-Prefix": "//elsewhere"}).text
    form = {"queue": "mail", "back": "//elsewhere.example"}
    assert visitor.post("/queues/pause", data=form, headers=headers | HERE).location == "/jobs/elsewhere.example"


def test_a_backend_that_is_down_hides_no_other_and_is_left_out_of_the_metrics(site):
    site.configure(backends={"new": "rq+redis://:hunter2@127.0.0.1:1/0"}, store=f"sqlite:///{site.folder}/store.db")
    id = park(site).id
    for path in ("/", "/jobs/ready", "/jobs/failed", f"/job?id={id}x"):
        page = client().get(path)
        assert (page.status_code, "that the broker is up" in page.text, "hunter2" in page.text) == (200, True, False)
    metrics = client().get("/metrics").text
    assert 'unijob_jobs{backend="default",queue="default",state="failed"} 1.0' in metrics
    assert 'unijob_queue_latency_seconds{backend="default",queue="default"} 0.0' in metrics
    assert re.findall(r'.*backend="new".*', metrics) == ['unijob_backend_up{backend="new"} 0.0']


def test_it_mounts_in_an_asgi_application(site):
    async def is_admin(scope):
        return (b"x-admin", b"yes") in scope["headers"]

    async def visit():
        (app := FastAPI()).mount("/ops/jobs", unijob.dashboard.asgi(authorize=is_admin))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as visitor:
            assert (await visitor.get("/ops/jobs/")).status_code == 403
            form, headers = {"queue": "mail"}, HERE | {"x-admin": "yes"}
            return await visitor.post("/ops/jobs/queues/pause", data=form, headers=headers, follow_redirects=True)

    page = asyncio.run(visit()).text
    assert ("Paused mail." in page, 'href="/ops/jobs/workers"' in page) == (True, True)


DJANGO = """
import asyncio, django
from django.conf import settings
from django.urls import include, path

settings.configure(
    SECRET_KEY="x", ROOT_URLCONF="__main__", ALLOWED_HOSTS=["testserver"], UNIJOB={"backend": "huey+sqlite:///jobs.db"},
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "app.db", "ATOMIC_REQUESTS": True}},
    INSTALLED_APPS=[
        "django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "unijob.contrib.django"
    ],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware", "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import AsyncClient, Client

urlpatterns = [path("ops/jobs/", include("unijob.contrib.django.urls"))]
call_command("migrate", verbosity=0)
call_command("makemigrations", "--check", "--dry-run", verbosity=0)
found = [Client().get("/ops/jobs/").status_code]
for n, (staff, permission) in enumerate([(False, "change"), (True, None), (True, "view"), (True, "change")]):
    user = User.objects.create(username=n, is_staff=staff)
    user.user_permissions.set(Permission.objects.filter(codename=f"{permission}_dashboard"))
    (visitor := Client(enforce_csrf_checks=True, headers={"Origin": "http://testserver"})).force_login(user)
    answers = visitor.get("/ops/jobs/"), visitor.post("/ops/jobs/queues/pause", {"queue": "default"})
    found.append(tuple(each.status_code for each in answers))
    print(*(each.content.decode() for each in answers if each.status_code == 403))
print(found, "Paused default." in visitor.get("/ops/jobs/").content.decode())
(visitor := AsyncClient()).force_login(user)
print(b'href="/ops/jobs/workers"' in asyncio.run(visitor.get("/ops/jobs/")).content)
"""


def test_in_django_it_is_for_staff_with_a_permission(site):
    done = site.launch([sys.executable, "-c", DJANGO], UNIJOB_APP="")
    assert done.wait() == 0, done.log
    assert done.log.endswith("[302, (403, 403), (403, 403), (200, 403), (200, 303)] True\nTrue\n")
    for text in ("for active staff", "need the permission unijob.view_dashboard", "unijob.change_dashboard to change"):
        assert text in done.log
