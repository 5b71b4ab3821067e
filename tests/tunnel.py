"""A proxy on loopback that strips a prefix, as JupyterHub's does, and can stall or drop."""

import socket
from contextlib import contextmanager, suppress
from threading import Event, Thread
from urllib.parse import urlsplit

PREFIX = "/user/ada/proxy/5006"


class Tunnel:
    def __init__(self):
        self.is_up, self.flowing, self.received = True, Event(), 0
        self.flowing.set()
        self._sockets = []

    @contextmanager
    def to(self, url):
        """Gives the address under which the tunnel offers a page."""
        target = urlsplit(url)
        with socket.create_server(("127.0.0.1", 0)) as server:
            Thread(target=self._accept, args=(server, target.port), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.getsockname()[1]}{PREFIX}{target.path}"
            finally:
                self._sockets.append(server)
                self.drop()

    def drop(self):
        self.is_up = False
        self.flowing.set()
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as one:
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self, server, port):
        with suppress(OSError):
            while True:
                browser, _ = server.accept()
                if not self.is_up:
                    browser.close()
                    continue
                site = socket.create_connection(("127.0.0.1", port))
                self._sockets += [browser, site]
                for ends in (browser, site, False), (site, browser, True):
                    Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, is_answer):
        with suppress(OSError):
            while data := source.recv(2**16):
                if is_answer:
                    self.flowing.wait()
                    self.received += len(data)
                sink.sendall(data if is_answer else data.replace(f" {PREFIX}/".encode(), b" /", 1))
            sink.shutdown(socket.SHUT_WR)
