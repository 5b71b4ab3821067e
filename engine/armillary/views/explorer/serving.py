"""The explorer as a web page."""

import asyncio
import socket
from concurrent.futures import Future
from threading import Thread
from typing import Any, Self

import panel as pn
from panel.io.server import get_server
from tornado.ioloop import IOLoop

from armillary.errors import ArmillaryError
from armillary.views.explorer.page import Explorer
from armillary.views.scene import Scene

LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "::")


class Site:
    """A server in a thread of its own. `explorers` has one for each open page."""

    def __init__(self, scene: Scene, port: int | None = None, address: str | None = None) -> None:
        self.explorers: list[Explorer] = []
        self._scene, address = scene, address or LOOPBACK
        started: Future[Any] = Future()
        serving = self._serve(address, port or 0, started)
        self._thread = Thread(target=asyncio.run, args=(serving,), daemon=True)
        self._thread.start()
        try:
            self._server = started.result()
        except (OSError, OverflowError) as error:
            raise ArmillaryError(
                f"Cannot listen on {address}, port {port or 0}: {error}. "
                "Choose another --port, or leave it out."
            ) from None
        host = socket.gethostname() if address in _EVERYWHERE else address
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.port}/"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait(self) -> None:
        self._thread.join()

    def stop(self) -> None:
        self._server.io_loop.add_callback(self._stopping.set)
        self._thread.join(timeout=5)

    async def _serve(self, address: str, port: int, started: Future[Any]) -> None:
        self._stopping = asyncio.Event()
        try:
            server = get_server(
                {"/": self._visit},
                port=port,
                address=address,
                loop=IOLoop.current(),
                title="Armillary",
                location=False,
            )
            # Only pages from this server may open its socket, whatever port it was given.
            names = {"localhost", LOOPBACK, address}
            names |= {socket.gethostname(), socket.getfqdn()} if address in _EVERYWHERE else set()
            server._tornado.websocket_origins.update(f"{name}:{server.port}" for name in names)
            server.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(server)
        await self._stopping.wait()
        for explorer in self.explorers:
            explorer.close()
        server.unlisten()

    def _visit(self) -> Explorer:
        explorer = Explorer(self._scene, height=None)
        self.explorers.append(explorer)

        def leave(_: Any) -> None:
            explorer.close()
            self.explorers.remove(explorer)

        pn.state.on_session_destroyed(leave)
        return explorer
