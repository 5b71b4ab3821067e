"""The explorer as a web page, served only to those who know its secret address."""

import asyncio
import html
import os
import socket
import webbrowser
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, Self

import panel as pn
from panel.io.server import get_server
from tornado.ioloop import IOLoop
from tornado.web import RedirectHandler

from armillary.errors import ArmillaryError
from armillary.parallel.secret import new_secret, require_secret
from armillary.views.explorer.page import Explorer
from armillary.views.explorer.session import DetailSettings
from armillary.views.render.scene import Scene

LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "::")
MAX_THREADS = 32  # slow views must leave some for the rest of the page
CLOSING_SECONDS = 2
_ICON = "static/extensions/panel/images/favicon.ico"


async def _hang_up(server: Any) -> None:
    """Let the messages on their way finish. The loop's end would cancel them, with warnings."""
    for page in server.get_sessions():
        await page.with_document_locked(lambda: None)  # Bokeh holds the lock while it sends
    for client in (clients := server._tornado._clients):
        client._socket.close()
    while clients:
        await asyncio.sleep(0.01)


class Site:
    """A server in a thread of its own. `explorers` has one for each open page.

    `url` holds a random secret, and nothing is served without it. Under JupyterHub, `hub_path` is
    where its proxy offers the page.
    """

    def __init__(
        self,
        scene: Scene,
        port: int | None = None,
        address: str | None = None,
        details: DetailSettings | None = None,
    ) -> None:
        self.explorers: list[Explorer] = []
        self._scene, self._details, address = scene, details, address or LOOPBACK
        # It goes in the path, since a browser would send a cookie to every port of the host.
        self._secret = new_secret()
        self._files = ExitStack()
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
        host = f"[{host}]" if ":" in host else host
        self.url = f"http://{host}:{self._server.port}/{self._secret}/"
        hub = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
        self.hub_path = hub and f"{hub}proxy/{self._server.port}/{self._secret}/"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def open_browser(self) -> None:
        """Open the page through a private file: every user can read a browser's command line."""
        page = Path(self._files.enter_context(TemporaryDirectory()), "armillary.html")
        page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(self.url)}">')
        webbrowser.open(page.as_uri())

    def wait(self) -> None:
        self._thread.join()

    def stop(self) -> None:
        self._server.io_loop.add_callback(self._stopping.set)
        self._thread.join(timeout=5)
        self._files.close()

    async def _serve(self, address: str, port: int, started: Future[Any]) -> None:
        self._stopping = asyncio.Event()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        try:
            server = get_server(
                {"/": self._visit},
                port=port,
                address=address,
                loop=IOLoop.current(),
                title="Armillary",
                location=False,
                prefix=self._secret,
                liveness=True,
                websocket_compression_level=1,
                # The page asks for its icon beside itself, and Bokeh serves it only at the root.
                extra_patterns=[("/favicon.ico", RedirectHandler, {"url": _ICON})],
            )
            require_secret(server._tornado, self._secret)
            # A proxy or a tunnel gives the page another origin. The socket's path needs the secret
            # too, and there is no cookie for another site to borrow, so the origin adds nothing.
            server._tornado.websocket_origins.add("*")
            server.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(server)
        await self._stopping.wait()
        for explorer in self.explorers:
            explorer.session.is_live = False
            explorer.close()
        server.unlisten()
        with suppress(TimeoutError):
            await asyncio.wait_for(_hang_up(server), CLOSING_SECONDS)

    def _visit(self) -> Explorer:
        explorer = Explorer(self._scene, height=None, details=self._details)
        # The page reloads instead, which also works after Bokeh has discarded its session.
        assert explorer.session.document
        settings = {"reconnect_session": False, "notify_connection_status": False}
        explorer.session.document.config.update(**settings)
        self.explorers.append(explorer)

        def leave(_: Any) -> None:
            explorer.session.is_live = False
            explorer.close()
            self.explorers.remove(explorer)

        pn.state.on_session_destroyed(leave)
        return explorer
