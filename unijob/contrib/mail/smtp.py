"""A message as bytes, and one try at sending them."""

import copy
import re
import smtplib
import ssl
from contextlib import suppress
from email import policy
from email.generator import BytesGenerator
from email.message import Message
from email.utils import formatdate, getaddresses, make_msgid
from io import BytesIO
from typing import Any

from unijob._execute.steps import Step
from unijob.contrib.mail.errors import MailRefused, RecipientRejected, TemporaryFailure
from unijob.contrib.mail.server import Server
from unijob.errors import InvalidArguments

_BAD_MAILBOX = {"5.1.1", "5.1.2", "5.1.3", "5.1.4", "5.1.6", "5.1.10", "5.2.1", "5.2.2"}  # from RFC 3463 and RFC 7505
_NO_SUCH_USER = re.compile(r"user|mailbox|recipient|address|account", re.I)
_ABOUT_THE_SENDER = re.compile(r"relay|auth|sender|helo|client|block|spam|policy|denied|too many", re.I)


def flatten(message: Message, sender: str | None, recipients: list[str] | None) -> tuple[str, list[str], str]:
    """Return the address that the mail is from, those that it goes to, and its bytes as Latin-1."""
    if sender:
        senders = _addresses([sender])
    else:
        senders = _addresses(message.get_all("Sender") or message.get_all("From", []))
    if recipients is None:
        recipients = [each for header in ("To", "Cc", "Bcc") for each in message.get_all(header, [])]
    elif isinstance(recipients, str):
        recipients = [recipients]
    to = _addresses(recipients)
    if not senders or not to:
        raise InvalidArguments("A mail needs a valid From address, and at least one in To, Cc or Bcc.")
    sent = copy.copy(message)
    del sent["Bcc"]  # this also gives the copy headers of its own
    # Fixed now, so that a recipient who gets a retry sees the same mail.
    if "Date" not in sent:
        sent["Date"] = formatdate(localtime=True)
    if "Message-ID" not in sent:
        domain = senders[0].rpartition("@")[2]
        sent["Message-ID"] = make_msgid(domain=domain.encode("idna").decode())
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
    # `getaddresses` passes over what it cannot read, and that recipient would silently get no mail.
    if len(found) < len([text for text in texts if "@" in text]):
        raise InvalidArguments(
            "A mail address cannot be read; write it as name@example.org or Name <name@example.org>."
        )
    return list(dict.fromkeys(found))


def send(server: Server, sender: str, message: bytes, step: Step) -> None:
    """Send the mail. The step's cursor holds who is still to get it, so that a retry leaves out those who have."""
    cursor = step.cursor
    refused = _try(server, sender, cursor["to"], message) if cursor["to"] else {}
    replies = {address: f"{code} {text.decode(errors='replace')}" for address, (code, text) in refused.items()}
    left = {address: reply for address, reply in replies.items() if not _is_bad_recipient(reply)}
    cursor["to"] = list(left)
    cursor["rejected"] |= {address: reply for address, reply in replies.items() if address not in left}
    # RFC 5321 has a client take 552 for "too many recipients", and send to the rest later.
    if any(reply.startswith(("4", "552")) for reply in left.values()):
        raise TemporaryFailure(_listed(left))
    if left:
        raise MailRefused(_listed(left))
    if cursor["rejected"]:
        raise RecipientRejected(_listed(cursor["rejected"]))


def _is_bad_recipient(reply: str) -> bool:
    """Servers also answer a recipient with what they hold against the sender, so only a plain reply counts."""
    code, text = reply[:3], re.sub(r"\S+@\S+", "", reply[4:])
    if status := re.match(r"\d\.\d+\.\d+", text):
        return status[0] in _BAD_MAILBOX and "sender" not in text.lower()
    return code in ("550", "551", "553") and bool(_NO_SUCH_USER.search(text)) and not _ABOUT_THE_SENDER.search(text)


def _listed(replies: dict[str, str]) -> str:
    return "; ".join(f"{address}: {reply}" for address, reply in replies.items())


def _try(server: Server, sender: str, recipients: list[str], message: bytes) -> dict[str, tuple[int, bytes]]:
    """Try to send the mail, and return the reply to each recipient who did not get it."""
    connection = None
    try:
        connection = _connect(server)
        options = []
        if not "".join([sender, *recipients]).isascii():
            options.append("SMTPUTF8")
        if not message.isascii() and connection.has_extn("8bitmime"):
            options.append("BODY=8BITMIME")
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
        connection: smtplib.SMTP = smtplib.SMTP_SSL(server.host, server.port, timeout=server.timeout, context=context)
    else:
        connection = smtplib.SMTP(server.host, server.port, timeout=server.timeout)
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
