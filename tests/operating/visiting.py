"""Using the dashboard as a browser without a script would."""

import re
from html import unescape

import unijob.dashboard
from unijob.adapter import Failure, Parked

HERE = {"Origin": "http://localhost"}


def client(access=True, **options):
    return unijob.dashboard.wsgi(authorize=lambda environ: access, **options).test_client()


def text_of(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page.text)).split())


def form_of(page, label):
    """The address and the fields of the first form whose button has a label that starts so."""
    for action, form in re.findall(r'<form method="post" action="(.*?)"(.*?)</form>', page.text, re.DOTALL):
        if re.search(rf'(aria-label="|<button[^>]*>){re.escape(label)}', form):
            return action, {name: unescape(value) for name, value in re.findall(r'name="(.*?)" value="(.*?)"', form)}
    raise AssertionError(f"There is no button {label!r} on: {text_of(page)}")


def press(visitor, page, label):
    action, fields = form_of(page, label)
    return visitor.post(action, data=fields, headers=HERE, follow_redirects=True)


def link_of(page, text):
    found = re.search(rf'href="([^"]*)"[^>]*>{re.escape(text)}<', page.text)
    return found and unescape(found[1])


def fail(adapter, job, error, count=1):
    """Park so many jobs, whose errors are numbered, and return their ids."""
    envelopes = [job.prepare(n).envelope() for n in range(count)]
    for n, envelope in enumerate(envelopes):
        adapter.park(Parked.of(envelope, Failure(error, f"number {n}", "its traceback")))
    return [envelope.id for envelope in envelopes]
