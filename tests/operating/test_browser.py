"""The dashboard's main paths in headless Chromium, on the example that `python3 run.py dashboard` shows."""

import os
import re
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from support.examples import EXAMPLES

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs chromium")
def test_somebody_on_call_resumes_retries_discards_cancels_and_runs_a_schedule(make_site):
    site = make_site("inline")
    demo = site.launch([sys.executable, EXAMPLES / "dashboard_demo.py", "--port", "0"])
    address = site.until(lambda: re.search(r"http://\S+", demo.log))[0]
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        page, complaints, asked = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(), [], set()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: asked.add(request.url.split("/")[2]))

        def press(name, said):
            page.get_by_role("button", name=name).first.press("Enter")
            expect(page.get_by_text(said).first).to_be_visible()

        page.goto(address)
        expect(page).to_have_url(address.partition("?")[0])
        press("Resume images", "Resumed images.")
        page.get_by_role("button", name="Pause mail").focus()
        expect(page.get_by_role("row", name="images").locator("[data-label=Ready]")).to_have_text("0")  # by itself
        expect(page.get_by_role("button", name="Pause mail")).to_be_focused()

        page.get_by_role("link", name="Failed", exact=True).click()
        press("Discard all shop.send_receipt", "deletes for good")
        press("Discard", "Discarded 6 jobs.")
        page.get_by_role("link", name="shop.charge").click()
        page.locator("a.id").click()
        for text in ("KeyError: 'card'", "reserve the stock", "shop.make_thumbnail"):
            expect(page.get_by_text(text).first).to_be_visible()
        press("Retry", "Retried 1 job.")

        page.get_by_role("link", name="Workers").click()
        page.get_by_role("link", name="shop.export").click()
        expect(page.get_by_text("of 900: writing rows")).to_be_visible()
        press("Cancel", "It cannot be undone")
        press("Cancel the job", "Cancelled ")

        page.get_by_role("link", name="Schedules").click()
        press("Run now nightly export", "Run nightly export now?")
        press("Run now", "Enqueued shop.export")

        page.set_viewport_size({"width": 360, "height": 700})
        for path in ("", "jobs/delayed", "jobs/blocked", "jobs/failed", "workers", "schedules"):
            page.goto(address.partition("?")[0] + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert (complaints, asked) == ([], {address.split("/")[2]})
    demo.stop()
