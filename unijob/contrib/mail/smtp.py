"""A message as bytes, and one try at sending them."""

import copy
import smtplib
import ssl
from contextlib import suppress
from email import policy
from email.generator import BytesGenerator
from email.message import Message
from email.utils import formatdate, getaddresses, make_msgid
from io import BytesIO
from typing import Any

from unijob._run.steps import Step
from unijob.contrib.mail.errors import MailRefused, RecipientRejected, TemporaryFailure
from unijob.contrib.mail.server import Server, current_server
from unijob.errors import InvalidArguments

_SOCKET_TIMEOUT = 60


def flatten(message: Message, sender: str | None, recipients: list[str] | None) -> tuple[str, list[str], str]:
    senders = _addresses([sender] if sender else message.get_all("Sender") or message.get_all("From", []))
    if recipients is None:
        recipients = [each for header in ("To", "Cc", "Bcc") for each in message.get_all(header, [])]
    to = _addresses([recipients] if isinstance(recipients, str) else recipients)
    if not senders or not to:
        raise InvalidArguments("A mail needs a valid From address, and at least one in To, Cc or Bcc.")
    sent = copy.copy(message)
    del sent["Bcc"]  # this also gives the copy headers of its own
    # Fixed now, so that a recipient who gets a retry sees the same mail.
    if "Date" not in sent:
        sent["Date"] = formatdate(localtime=True)
    if "Message-ID" not in sent:
        sent["Message-ID"] = make_msgid(domain=senders[0].rpartition("@")[2].encode("idna").decode())
    rules: Any = sent.policy
    if not "".join([*senders, *to]).isascii() and isinstance(rules, policy.EmailPolicy):
        rules = rules.clone(utf8=True)
    data = BytesIO()
    BytesGenerator(data, mangle_from_=False, policy=rules).flatten(sent, linesep="\r\n")
    return senders[0], to, data.getvalue().decode("latin-1")


def _addresses(headers: list[Any]) -> list[str]:
    texts = [str(header) for header in headers]
    if any("\r" in text or "\n" in text for text in texts):
        raise InvalidArguments("A mail address has a line break in it; remove that.")
    found = [address for text in texts for _, address in getaddresses([text]) if address]
    if len(found) < sum("@" in text for text in texts):
        raise InvalidArguments(
            "A mail address cannot be read; write it as name@example.org or Name <name@example.org>."
        )
    return list(dict.fromkeys(found))


def send(sender: str, message: bytes, step: Step) -> None:
    """The cursor holds who is still to get it, so that a retry leaves out those who have."""
    cursor = step.cursor
    refused = _try(sender, cursor["to"], message) if cursor["to"] else {}
    replies = {address: f"{code} {text.decode(errors='replace')}" for address, (code, text) in refused.items()}
    cursor["to"] = [address for address, reply in replies.items() if reply.startswith("4")]
    cursor["rejected"] |= {address: reply for address, reply in replies.items() if address not in cursor["to"]}
    if cursor["to"]:
        raise TemporaryFailure(_listed({address: replies[address] for address in cursor["to"]}))
    if cursor["rejected"]:
        raise RecipientRejected(_listed(cursor["rejected"]))


def _listed(replies: dict[str, str]) -> str:
    return "; ".join(f"{address}: {reply}" for address, reply in replies.items())


def _try(sender: str, recipients: list[str], message: bytes) -> dict[str, tuple[int, bytes]]:
    """Returns the reply to each recipient who did not get it."""
    server, connection = current_server(), None
    try:
        connection = _connect(server)
        international = not "".join([sender, *recipients]).isascii()
        options = ["SMTPUTF8"] * international + ["BODY=8BITMIME"] * (
            not message.isascii() and connection.has_extn("8bitmime")
        )
        return connection.sendmail(sender, recipients, message, options)
    except smtplib.SMTPRecipientsRefused as error:
        # After a 421, smtplib gives up without asking about the rest, or sending to those accepted.
        return dict.fromkeys(recipients, (421, b"the server closed the connection")) | error.recipients
    except smtplib.SMTPResponseException as error:
        reply = error.smtp_error.decode(errors="replace") if isinstance(error.smtp_error, bytes) else error.smtp_error
        failure = MailRefused if error.smtp_code >= 500 else TemporaryFailure
        raise failure(f"{server.host} answered {error.smtp_code} {reply}") from None
    except (ssl.SSLCertVerificationError, smtplib.SMTPNotSupportedError) as error:
        raise MailRefused(f"{server.host} cannot be used as configured: {error}") from None
    except OSError as error:
        raise TemporaryFailure(f"{server.host} cannot be reached: {error}") from error
    finally:
        if connection:
            with suppress(OSError):  # the mail is sent, whatever becomes of the goodbye
                connection.quit()
            connection.close()


def _connect(server: Server) -> smtplib.SMTP:
    context = ssl.create_default_context()
    if server.certfile:
        context.load_cert_chain(server.certfile, server.keyfile)
    if server.security == "tls":
        connection: smtplib.SMTP = smtplib.SMTP_SSL(server.host, server.port, timeout=_SOCKET_TIMEOUT, context=context)
    else:
        connection = smtplib.SMTP(server.host, server.port, timeout=_SOCKET_TIMEOUT)
    try:
        if server.security == "starttls":
            connection.starttls(context=context)
        connection.ehlo_or_helo_if_needed()
        if server.user:
            connection.login(server.user, server.password or "")
    except BaseException:
        connection.close()
        raise
    return connection
