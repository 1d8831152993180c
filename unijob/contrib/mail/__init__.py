"""Sending mail from a job. Every worker loads this module, so it imports the mail libraries only when used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unijob._decorator import job
from unijob._execute.steps import step
from unijob._job.retry import Retry
from unijob._serialization.envelope import Envelope
from unijob.contrib.mail.errors import MailRefused, RecipientRejected, TemporaryFailure
from unijob.contrib.mail.server import DEFAULT_MAILER, Server, configure, current_server
from unijob.errors import InvalidArguments, JobTimeout

if TYPE_CHECKING:
    from email.message import Message

__all__ = ["MailRefused", "RecipientRejected", "Server", "TemporaryFailure", "configure", "deliver", "deliver_later"]


@job(
    name="unijob.mail.deliver",
    timeout=300,
    optional=["timeout"],
    retry=Retry(on=(TemporaryFailure, JobTimeout), attempts=12),  # about eleven hours in all
    discard_on=RecipientRejected,
)
def deliver(sender: str, recipients: list[str], message: str, mailer: str = DEFAULT_MAILER) -> None:
    """Send one mail. `message` is its bytes as Latin-1, which keeps ASCII at its own size."""
    from unijob.contrib.mail.smtp import send

    server, data = current_server(mailer), message.encode("latin-1")
    step("send", lambda step: send(server, sender, data, step), start={"to": recipients, "rejected": {}})


def deliver_later(
    message: Message, *, sender: str | None = None, recipients: list[str] | None = None, mailer: str = DEFAULT_MAILER
) -> Envelope:
    """Enqueue a standard `EmailMessage`. The worker has the SMTP settings.

    It goes from its Sender or From to its To, Cc and Bcc, unless `sender` or `recipients` say otherwise. `mailer`
    names one of Django's MAILERS.
    """
    from email.message import Message

    from unijob.contrib.mail.smtp import flatten

    if not isinstance(message, Message):
        raise InvalidArguments(f"deliver_later takes an email.message.EmailMessage, not a {type(message).__name__}.")
    sender, recipients, text = flatten(message, sender, recipients)
    if mailer == DEFAULT_MAILER:  # the job's own default, which the message need not carry
        return deliver.enqueue(sender, recipients, text)
    return deliver.enqueue(sender, recipients, text, mailer)
