"""A real local SMTP server. An address's first part says how it is answered."""

from contextlib import contextmanager
from email import message_from_bytes, policy

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from support.servers import free_port


class Mailbox:
    def __init__(self):
        self.received = []
        self.greylisted = set()
        self.replies = {}
        self.most = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("unknown"):
            return "550 no such user"
        if reply := self.replies.get(address):
            return reply
        if len(envelope.rcpt_tos) == self.most:
            return "552 Too many recipients"
        if address.startswith("grey") and address not in self.greylisted:
            self.greylisted.add(address)
            return "451 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.received.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"


@contextmanager
def serving(port=None, **options):
    def authenticate(server, session, envelope, mechanism, data):
        return AuthResult(success=data.password == b"s3cret", handled=False)

    mailbox = Mailbox()
    mailbox.port = port or free_port()
    controller = Controller(mailbox, "127.0.0.1", mailbox.port, authenticator=authenticate, **options)
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
