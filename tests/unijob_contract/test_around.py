from contextlib import suppress
from contextvars import copy_context

from unijob_contract import jobs


def as_tenant(name, *args, **kwargs):
    def enqueue():
        jobs.tenant.set(name)
        with suppress(ValueError):  # inline, the job's own
            return jobs.for_tenant.enqueue(*args, **kwargs)

    return copy_context().run(enqueue)


def test_context_hooks_and_events(site):
    site.needs("retry")
    retried = as_tenant("acme", "retried", ["OSError"], child=True)
    as_tenant("globex", "parked", ["ValueError"])
    jobs.for_tenant.enqueue("nobody's")
    site.start()
    site.wait("event", 12)
    site.wait("on_failure")

    def tenants(mark):
        return [run.tenant for run in site.entries(mark)]

    assert tenants("retried tenant") == tenants("retried child tenant") == ["acme", "acme"]
    assert (tenants("parked tenant"), tenants("nobody's tenant")) == (["globex"], [None])
    assert sorted(tenants("around"), key=str) == [None, *["acme"] * 4, "globex"]
    assert [(run.tenant, run.error) for run in site.entries("on_failure")] == [("globex", "ValueError")]
    events = sorted(each.event for each in site.entries("event") if each.id == retried.id)
    assert events == ["retried", "started", "started", "succeeded"]
    assert jobs.tenant.get(None) is None
