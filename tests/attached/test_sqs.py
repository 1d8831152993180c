"""What Amazon SQS really takes, and how its queues are set up. moto stands in for it."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from celery import signals

import unijob
from unijob.errors import SendRefused
from unijob_contract import jobs

pytestmark = pytest.mark.newest


@pytest.fixture
def site(make_site, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    site = make_site("attached-celery+sqs")
    set_up(site, site.prefix)
    return site


@pytest.fixture
def sqs(server):
    import boto3

    keys = {"aws_access_key_id": "tests", "aws_secret_access_key": "secret"}
    return boto3.client("sqs", "us-east-1", endpoint_url=f"http://127.0.0.1:{server('sqs').port}", **keys)


def set_up(site, default_queue, **options):
    site.tuning = {"conf": {"task_default_queue": default_queue, "broker_transport_options": options}}
    site.configure(store=f"sqlite:///{site.folder}/store.db")


@contextmanager
def unavailable_at_first(port, statuses):
    """Stand before SQS, and answer each send with the next of these statuses, for as long as there is one."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            if statuses and self.headers["X-Amz-Target"].endswith(".SendMessage"):
                status, body = statuses.pop(0), b'{"__type": "ServiceUnavailable"}'
            else:
                behind = http.client.HTTPConnection("127.0.0.1", port)
                behind.request("POST", self.path, request, dict(self.headers))
                response = behind.getresponse()
                status, body = response.status, response.read()
                behind.close()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, args=[0.01], daemon=True).start()
        yield front.server_port
        front.shutdown()


def test_a_job_that_sqs_would_not_take_is_refused_at_the_call(site, sqs):
    jobs.note.enqueue("x" * 585_000)
    assert site.counts().ready == 1
    for job in (jobs.note, jobs.note.using(wait=60)):
        for text in ("x" * 590_000, "é" * 100_000):  # kombu escapes all but ASCII
            with pytest.raises(unijob.SerializationError, match="takes 1,048,576"):
                job.enqueue(text)
    assert site.counts().delayed == 0

    sqs.create_queue(QueueName=f"{site.prefix}-small", Attributes={"MaximumMessageSize": "4096"})
    set_up(site, f"{site.prefix}-small")
    with pytest.raises(unijob.SerializationError, match="takes 4,096"):
        jobs.note.using(wait=60).enqueue("x" * 4000)
    with pytest.raises(SendRefused) as refused:
        site.adapter.send([envelope := jobs.note.prepare("x" * 4000).envelope()])
    assert refused.value.refused == {envelope.id}
    assert refused.value.for_good


def test_a_send_outlasts_a_passing_fault_but_not_an_outage(site):
    statuses = []
    with unavailable_at_first(site.server.port, statuses) as port:
        site.url = site.url.replace(str(site.server.port), str(port))
        set_up(site, site.prefix)
        jobs.note.enqueue("first")  # which also loads botocore, so that the next send's time is its own
        statuses.append(503)
        jobs.note.enqueue("second try")
        assert statuses == []
        assert site.counts().ready == 2

        statuses += [503] * 10
        with pytest.raises(unijob.EnqueueError, match="ServiceUnavailable") as outage:
            jobs.note.enqueue("down")
        assert outage.value.refusal is None


def test_check_reads_the_queues_own_settings_and_creates_no_queue(site, sqs):
    assert site.counts().ready == 0
    assert any("Before a new queue is first used" in risk for risk in site.adapter.risks(["default"]))
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix=site.prefix)

    sqs.create_queue(QueueName=site.prefix, Attributes={"VisibilityTimeout": "45", "MessageRetentionPeriod": "600"})
    set_up(site, site.prefix, visibility_timeout=3600)
    visibility, retention = site.adapter.risks(["default"])[-2:]
    assert f"{site.prefix} (45 s)" in visibility
    assert f"{site.prefix} for 600 s" in retention


def test_a_predefined_queue_with_dots_takes_each_message_of_a_job_in_the_hosts_group(site, sqs):
    def group(properties, **details):
        properties.update(MessageGroupId="tenant-7", MessageDeduplicationId="the call")

    name = f"{site.prefix}-mail.fifo"
    url = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})["QueueUrl"]
    set_up(site, f"{site.prefix}.mail.fifo", predefined_queues={name: {"url": url}})
    signals.before_task_publish.connect(group)
    try:
        sent = jobs.note.enqueue("grouped")
    finally:
        signals.before_task_publish.disconnect(group)
    site.adapter.resend([sent.replace(attempt=2)])

    assert site.counts().ready == 2
    messages = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, AttributeNames=["All"])["Messages"]
    assert [each["Attributes"]["MessageGroupId"] for each in messages] == ["tenant-7"] * 2
    with pytest.raises(unijob.UnsupportedOption, match="Add 'mail' to predefined_queues"):
        jobs.mail.using(priority=5).enqueue("refused")
