"""The explorer in a browser: a server for one user, on this machine's loopback address alone.

Every request needs the token that is in the link. A request can name no file.
"""

import json
import secrets
import socket
import warnings
import webbrowser
from typing import Any

import uvicorn
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from maialens.explorer import front_end
from maialens.explorer.session import LARGEST_INPUT, Session
from maialens.model.maia import OpeningWarning
from maialens.viz.html import render

_LARGEST_REQUEST = 2 * LARGEST_INPUT
_HEADERS = {
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; style-src "
    "'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'",
}


class Server:
    """It listens as soon as it is made, so its `url` can be opened before `run` is called."""

    def __init__(self, session: Session, port: int = 0) -> None:
        self._session, self._token = session, secrets.token_urlsafe(24)
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise OSError(
                f"Port {port} cannot be used ({error}). Pick another with --port."
            ) from None
        # Or else a small answer waits 40 ms for the acknowledgement of its own headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        routes = [Route("/", self._page), Route("/ask/{kind}", self._ask, methods=["POST"])]
        options: dict[str, Any] = {"log_level": "warning", "proxy_headers": False, "ws": "none"}
        self._server = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), **options))

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/?token={self._token}"

    def run(self, open_browser: bool = False) -> None:
        """Answer until `stop` is called, or Ctrl-C is pressed."""
        # The page says this itself, below the moves.
        warnings.filterwarnings("ignore", category=OpeningWarning)
        if open_browser:
            webbrowser.open(self.url)
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    async def _page(self, request: Request) -> Response:
        if refusal := self._refusal(request, request.query_params.get("token", "")):
            page = render(front_end.STATIC / "old_link.html.jinja", refusal=refusal)
            return HTMLResponse(str(page), 403, _HEADERS)
        script = Markup(front_end.script("browser"))
        page = render(front_end.STATIC / "page.html.jinja", script=script)
        return HTMLResponse(str(page), headers=_HEADERS)

    async def _ask(self, request: Request) -> Response:
        if refusal := self._refusal(request, request.headers.get("X-Token", "")):
            return JSONResponse({"error": refusal}, 403, _HEADERS)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _LARGEST_REQUEST:
                return JSONResponse({"error": "That is too large for the explorer."}, 413, _HEADERS)
        try:
            question = json.loads(body)
        except (ValueError, RecursionError):
            return JSONResponse({"error": "The request is not JSON."}, 400, _HEADERS)
        answer = await run_in_threadpool(
            self._session.answer, request.path_params["kind"], question
        )
        return Response(json.dumps(answer, allow_nan=False), 200, _HEADERS, "application/json")

    def _refusal(self, request: Request, token: str) -> str | None:
        # Any port will do, since an SSH tunnel may have another at its near end.
        host = request.headers.get("Host", "")
        if host.rpartition(":")[0] not in ("127.0.0.1", "localhost", "[::1]"):
            return (
                "The explorer answers only at localhost. From another machine, use an SSH tunnel."
            )
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            return "The explorer answers only its own page."
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            return (
                "This link's token is missing, or is from an earlier run of the explorer. Open the "
                "link that the command printed, and paste this one into the box under the board."
            )
        return None
