"""The dashboard in headless Chromium."""

import http.client
import os
import re
import shutil
import ssl
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

import unijob.dashboard
from operating.visiting import fail
from support.examples import EXAMPLES
from unijob_contract import jobs

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"width": 390, "height": 700}

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def proxy_with_tls(port):
    """It serves that port under /ops, and takes the prefix off, as nginx is mostly set up to."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = dict(self.headers) | {"Host": f"127.0.0.1:{port}", "X-Forwarded-Proto": "https"}
            behind = http.client.HTTPConnection("127.0.0.1", port)
            behind.request(self.command, self.path.removeprefix("/ops"), body, headers)
            response = behind.getresponse()
            self.send_response_only(response.status if self.path.startswith("/ops/") else 404)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.read())
            behind.close()

        def do_POST(self):
            self.do_GET()

    server, context = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("localhost").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return server


def test_somebody_on_call_resumes_retries_discards_cancels_and_runs_a_schedule(make_site, browser):
    """It is the example that `python3 run.py dashboard` shows, behind a proxy."""
    site = make_site("inline")
    demo = site.launch([sys.executable, EXAMPLES / "dashboard_demo.py", "--port", "0", "--path-prefix", "/ops"])
    port, token = site.until(lambda: re.search(r"http://\S+:(\d+)/ops/(\S+)", demo.log)).groups()
    with serving(proxy_with_tls(int(port))) as proxy, browser.new_context(ignore_https_errors=True) as context:
        address, page, complaints, asked = f"https://localhost:{proxy}/ops/", context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("request", lambda request: asked.append(request.url))

        def press(name, said):
            page.get_by_role("button", name=name).first.press("Enter")
            expect(page.get_by_text(said).first).to_be_visible()

        page.goto(address + token)
        expect(page).to_have_url(address)
        assert [(each["path"], each["secure"]) for each in context.cookies()] == [("/ops", True)]
        press("Resume images", "Resumed images.")
        page.get_by_role("button", name="Pause mail").focus()
        expect(page.get_by_role("row", name="images").locator("[data-label=Ready]")).to_have_text("0")  # by itself
        expect(page.get_by_role("button", name="Pause mail")).to_be_focused()

        page.get_by_role("link", name="Failed", exact=True).click()
        press("Discard all shop.send_receipt", "Discard 6 failed jobs")
        page.reload()
        press("Discard 6 jobs", "Discarded 6 jobs.")
        page.go_back()
        expect(page.get_by_text("This was already confirmed")).to_be_visible()
        page.get_by_role("link", name="Go back").click()
        page.get_by_role("link", name="shop.charge").click()
        page.locator("a.id").click()
        for text in ("KeyError: 'card'", "reserve the stock", "shop.make_thumbnail"):
            expect(page.get_by_text(text).first).to_be_visible()
        press("Retry", "Retried 1 job.")

        page.get_by_role("link", name="Workers").click()
        page.get_by_role("link", name="shop.export").click()
        expect(page.get_by_text("of 900: writing rows")).to_be_visible()
        press("Cancel", "It cannot be undone")
        press("Cancel the job", "Its run is told to stop.")

        page.get_by_role("link", name="Schedules").click()
        press("Run now nightly export", "Run nightly export now?")
        press("Run now", "Enqueued shop.export")
        expect(page.get_by_role("button", name="Run now nightly export")).to_be_focused()
    assert complaints == []
    assert [url for url in asked if not url.startswith(address)] == []
    demo.stop()


@pytest.mark.parametrize("name", ["huey+sqlite", "attached-rq+redis", "celery+amqp"])
def test_on_a_phone_the_page_keeps_its_place_and_never_looks_fresher_than_it_is(make_site, own_hooks, browser, name):
    site = make_site(name)
    site.configure(store=f"sqlite:///{site.folder}/store.db")
    long_queue = "tenant-" + "w" * 90
    long_job = unijob.job(name="shop." + "W" * 120, queue=long_queue)(lambda n: None)
    unijob.schedule("W" * 100, long_job.prepare(1), every=3600)
    id, *_ = fail(site.adapter, long_job, "W" * 100, 3)
    long_job.enqueue(1)
    jobs.note.using(queue="mail").enqueue(1)
    visit = {"access": True, "answers": threading.Event()}
    visit["answers"].set()
    application = unijob.dashboard.wsgi(authorize=lambda environ: visit["answers"].wait() and visit["access"])
    server = make_server("127.0.0.1", 0, application, threaded=True)
    with serving(server) as port, browser.new_context(viewport=PHONE) as context:
        address, page = f"http://127.0.0.1:{port}/", context.new_page()
        for path in ("jobs/ready", "jobs/failed", f"jobs/failed?job={long_job.name}", f"job?id={id}", "schedules", ""):
            page.goto(address + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], path

        def top_of_the_button():
            """It is found and measured in one step, since a refresh may replace it."""
            return page.evaluate("document.querySelector('button[aria-label$=mail]').getBoundingClientRect().top")

        page.clock.install()
        page.reload()
        pause, resume = (page.get_by_role("button", name=f"{verb} mail") for verb in ("Pause", "Resume"))
        pause.scroll_into_view_if_needed()
        top = top_of_the_button()
        pause.click()
        expect(resume).to_be_focused()  # and a new line on the pause stands above it
        assert top_of_the_button() == pytest.approx(top, abs=1.5)

        def after_a_while(condition):
            site.until(lambda: page.clock.fast_forward(5000) or condition())

        unijob.resume("mail")  # while the pointer rests on the button
        after_a_while(pause.count)
        assert top_of_the_button() == pytest.approx(top, abs=1.5)
        after_a_while(lambda: not page.get_by_text("Paused mail.").count())

        visit["answers"].clear()
        after_a_while(page.get_by_text("slow to answer").is_visible)
        visit["access"] = False
        visit["answers"].set()
        after_a_while(page.get_by_text("Your session has ended").is_visible)
        visit["access"] = True

        page.goto(address + "jobs/failed")
        page.get_by_role("button", name="Retry all failed jobs").click()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_role("button", name="Retry 3 jobs").dblclick()
        expect(page.get_by_text("Retried 3 jobs.")).to_be_visible()
    assert site.counts(long_queue).ready == 4
