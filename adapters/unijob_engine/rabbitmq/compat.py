"""py-amqp's private names."""

import ssl
from typing import Any

import amqp


class _ContextTransport(amqp.transport.SSLTransport):  # type: ignore[misc]
    def _wrap_socket(self, sock: Any, context: Any = None, **options: Any) -> Any:
        return context.wrap_socket(sock, do_handshake_on_connect=False, **options)


class ConnectionWithContext(amqp.Connection):  # type: ignore[misc]
    """Also takes a finished SSLContext, which is all that a host's pika can give."""

    def Transport(self, host: str, timeout: float, tls: Any, *timeouts: Any, **options: Any) -> Any:
        if isinstance(tls, dict) and isinstance(tls.get("context"), ssl.SSLContext):
            return _ContextTransport(host, connect_timeout=timeout, ssl=tls)
        return super().Transport(host, timeout, tls, *timeouts, **options)
