import ssl
from email.message import EmailMessage

import pytest
import trustme

import unijob
from support import smtp
from support.servers import free_port
from unijob.contrib.mail import TemporaryFailure, deliver, deliver_later

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data")


def mail(to="Zoë <zoe@example.org>", **headers):
    message = EmailMessage()
    for name, value in {"From": "shop@example.org", "To": to, "Subject": "Grüße", **headers}.items():
        message[name] = value
    message.set_content("Schön.\nFrom here on.\n.\n")
    return message


@pytest.fixture
def mailbox(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with smtp.serving(tls_context=context, require_starttls=True, auth_required=True) as mailbox:
        monkeypatch.setenv("UNIJOB_SMTP_URL", f"smtp://shop:s3cret@127.0.0.1:{mailbox.port}")
        yield mailbox


def test_a_worker_sends_it_with_attachments_and_bcc_intact(make_site, mailbox):
    site, message = make_site("huey+sqlite"), mail(Cc="a@example.org, b@example.org", Bcc="hidden@example.org")
    message.add_attachment(bytes(range(256)), maintype="application", subtype="octet-stream", filename="a.bin")
    assert "s3cret" not in deliver_later(message).dumps()
    site.drain()

    [(recipients, received)] = mailbox.received
    assert recipients == ["zoe@example.org", "a@example.org", "b@example.org", "hidden@example.org"]
    assert (received["Bcc"], message["Bcc"], message["Date"]) == (None, "hidden@example.org", None)
    assert (received["Subject"], received.get_body().get_content()) == ("Grüße", "Schön.\r\nFrom here on.\r\n.\r\n")
    assert next(received.iter_attachments()).get_content() == bytes(range(256))


def test_a_retry_leaves_out_who_has_it_and_a_rejection_is_discarded_with_an_event(job_queue, mailbox, seen):
    deliver_later(mail("ok@example.org, grey@example.org, unknown@example.org"))
    job_queue.drain()
    assert [to for to, _ in mailbox.received] == [["ok@example.org"]]
    job_queue.drain(advance=60)

    assert [to for to, _ in mailbox.received] == [["ok@example.org"], ["grey@example.org"]]
    assert len({message["Message-ID"] for _, message in mailbox.received}) == 1
    assert (seen[-3:], job_queue.parked) == (["retried", "started", "discarded"], [])


def test_a_network_error_is_retried_with_backoff(job_queue, monkeypatch, seen):
    monkeypatch.setenv("UNIJOB_SMTP_URL", f"smtp+insecure://127.0.0.1:{(port := free_port())}")
    deliver_later(mail("zoë@example.org"))
    job_queue.drain(advance=30)
    assert seen.count("retried") == 3
    with smtp.serving(port) as mailbox:
        job_queue.drain(advance=200)
    assert [to for to, _ in mailbox.received] == [["zoë@example.org"]]


def test_a_failed_login_or_an_untrusted_server_parks(job_queue, mailbox, monkeypatch):
    for url in (f"smtp://shop:hunter2@127.0.0.1:{mailbox.port}", f"smtp://shop:hunter2@localhost:{mailbox.port}"):
        monkeypatch.setenv("UNIJOB_SMTP_URL", url)
        deliver_later(mail())
        job_queue.drain(raise_errors=False)
    login, certificate = job_queue.parked
    assert ("535" in login.error.message, "CERTIFICATE" in certificate.error.message) == (True, True)
    assert b"hunter2" not in login.dumps() + certificate.dumps()


def test_the_host_overrides_its_rules_like_any_jobs(job_queue, mailbox):
    unijob.configure(overrides={"unijob.mail.*": {"queue": "mail", "retry": None}})
    deliver_later(mail("grey@example.org"))
    assert job_queue.assert_enqueued(deliver).queue == "mail"
    with pytest.raises(TemporaryFailure, match="451"):
        job_queue.drain()


def test_a_mail_that_cannot_be_sent_fails_in_the_caller(job_queue):
    for mistake in (
        lambda: deliver_later("text"),
        lambda: deliver_later(EmailMessage()),
        lambda: deliver_later(mail(), recipients=["a@example.org\r\nRCPT TO:<b@example.org>"]),
    ):
        with pytest.raises(unijob.InvalidArguments):
            mistake()
    job_queue.assert_none_enqueued()


@pytest.mark.parametrize(
    ("reply", "event"),
    [
        ("554 5.7.1 <a@example.org>: Relay access denied", "parked"),
        ("530 5.7.0 Authentication required", "parked"),
        ("553 5.7.1 <shop@example.org>: Sender address rejected: not owned by user", "parked"),
        ("550 5.1.0 Sender address rejected: User unknown", "parked"),
        ("550 relay not permitted", "parked"),
        ("550 5.1.1 <a@example.org>: Recipient address rejected: User unknown in relay recipient table", "discarded"),
        ("552 5.2.2 Mailbox full", "discarded"),
    ],
)
def test_only_a_bad_mailbox_discards_a_mail(job_queue, mailbox, seen, reply, event):
    mailbox.replies["a@example.org"] = reply
    deliver_later(mail("a@example.org"))
    job_queue.drain(raise_errors=False)
    assert seen[-1] == event


def test_those_beyond_the_servers_limit_of_recipients_get_it_later(job_queue, mailbox):
    mailbox.most, to = 2, [f"{n}@example.org" for n in range(5)]
    deliver_later(mail(", ".join(to)))
    job_queue.drain(advance=60)
    assert [each for each, _ in mailbox.received] == [to[:2], to[2:4], to[4:]]
