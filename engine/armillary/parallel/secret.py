"""Keeps a web server to those who know a secret, which is the first part of all its paths."""

import logging
import secrets
from typing import Any

from tornado.httputil import HTTPServerRequest
from tornado.routing import Matcher, Rule
from tornado.web import Application, RequestHandler

log = logging.getLogger(__name__)


def new_secret() -> str:
    return secrets.token_hex(24)


def require_secret(application: Application, secret: str) -> None:
    """Refuse all other paths before any handler sees them, since some would reveal the secret."""
    application.default_router.rules.insert(0, Rule(_LacksSecret(secret), _Refusal))


def guard_dashboard(secret: str, scheduler: Any) -> None:
    """As an extension of Dask's scheduler, this runs before the first request is answered."""
    require_secret(scheduler.http_application, secret)
    server = scheduler.http_server
    log.warning(f"Dask's dashboard is at http://{server.address}:{server.port}/{secret}/status")


class _LacksSecret(Matcher):
    """Matches every request whose path does not start with the secret."""

    def __init__(self, secret: str) -> None:
        self._start = f"/{secret}/".encode()

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        start = request.path.encode()[: len(self._start)]
        return None if secrets.compare_digest(start, self._start) else {}


class _Refusal(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("This page is private. Open the whole address that Armillary printed.")

    def _log(self) -> None:
        """A refusal is no fault, and strangers should not write to the owner's terminal."""
