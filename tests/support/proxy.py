"""A TCP proxy on loopback, for a failover and for a machine that vanishes."""

import socket
import threading
from contextlib import suppress

from support.servers import free_port


class Proxy:
    def __init__(self, target):
        self.target = target
        """The port that new connections go to."""
        self.silent = False
        """Whether it swallows everything, and closes nothing."""
        self.port = free_port()
        self._sockets = [socket.create_server(("127.0.0.1", self.port))]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        for each in self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._sockets[0].accept()[0], socket.create_connection(("127.0.0.1", self.target))
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if not self.silent:
                    sink.sendall(data)
            if not self.silent:
                sink.shutdown(socket.SHUT_RDWR)
