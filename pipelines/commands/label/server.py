"""The HTTP interface of the labelling page."""

import io
import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from PIL import Image

from latentcbf.data.imported_store import ImportedEpisodeStore
from pipelines.commands.label.editor import LabelEditor

PAGE_DIRECTORY = Path(__file__).parent
LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)  # a forward may change the port
CONTENT_SECURITY_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
OUTDATED_ADDRESS_MESSAGE = (
    "This address is not the server's, which changes at each start: open the new address that `latentcbf label` "
    "printed in its terminal."
)

Response = tuple[bytes, str]  # the body and its content type


class LabelServer(ThreadingHTTPServer):
    """Serves the episodes of `store` on 127.0.0.1 at `port`; 0 selects a free port.

    Every path starts with a random token, and `Host` and `Origin` must be local, so that no other page in the browser
    can read frames or write labels. `recovery` is the value of `label.recovery`.
    """

    def __init__(self, store: ImportedEpisodeStore, port: int, recovery: bool | None = None) -> None:
        self.editor, self.token = LabelEditor(store, recovery), secrets.token_urlsafe(16)
        super().__init__(("127.0.0.1", port), LabelRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/{self.token}/"

    def server_close(self) -> None:
        """Close the socket and the editor."""
        super().server_close()
        self.editor.close()


class LabelRequestHandler(BaseHTTPRequestHandler):
    """Handles one connection of the labelling page. An error's body is one sentence of plain text."""

    server: LabelServer
    protocol_version = "HTTP/1.1"  # a new connection for each frame would double the latency of a port forward
    disable_nagle_algorithm = True

    def handle(self) -> None:
        """Serve the connection. A browser closes it without notice when it cancels a frame."""
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        """Serve the page, its script, `episodes` as JSON, or `frame/<episode>/<camera>/<step>` as PNG."""
        self._respond(self._read_resource)

    def do_POST(self) -> None:
        """Apply `label/<episode>/<step, safe or clear>` or `accept`, and respond as for `episodes`, with a notice."""
        self._respond(self._apply_edit)

    def log_message(self, *_: Any) -> None:
        """Suppress the request log."""

    def _read_resource(self, route: list) -> Response:
        match route:
            case [""]:
                return (PAGE_DIRECTORY / "page.html").read_bytes(), "text/html; charset=utf-8"
            case ["page.js" | "frames.js" as name]:
                return (PAGE_DIRECTORY / name).read_bytes(), "text/javascript; charset=utf-8"
            case ["episodes"]:
                return json.dumps(self.server.editor.get_state()).encode(), "application/json"
            case ["frame", int(index), int(camera), int(step)]:
                frame = self.server.editor.get_frame(index, camera, step)
                Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG", compress_level=1)
                return buffer.getvalue(), "image/png"
        raise IndexError(route)

    def _apply_edit(self, route: list) -> Response:
        editor = self.server.editor
        match route:
            case ["label", int(index), "clear"]:
                notice = editor.remove_label(index)
            case ["label", int(index), "safe"]:
                notice = editor.set_label(index, None)
            case ["label", int(index), int(step)]:
                notice = editor.set_label(index, step)
            case ["accept"]:
                notice = editor.accept_proposals()
            case _:
                raise IndexError(route)
        return json.dumps(editor.get_state() | {"notice": notice}).encode(), "application/json"

    def _respond(self, handle_route: Callable[[list], Response]) -> None:
        """Check the request's headers and token, and send what `handle_route` returns for the rest of its path."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        token, *segments = self.path.partition("?")[0].removeprefix("/").split("/")
        if not LOCAL_HOST.fullmatch(host):
            return self._send_text(HTTPStatus.FORBIDDEN, f"Host must be 127.0.0.1 or localhost, got {host!r}.")
        if origin not in (None, f"http://{host}"):
            return self._send_text(HTTPStatus.FORBIDDEN, f"Origin must be http://{host}, got {origin!r}.")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            return self._send_text(HTTPStatus.NOT_FOUND, OUTDATED_ADDRESS_MESSAGE)
        if not segments:  # the page's relative addresses need the final slash
            return self._send_body(HTTPStatus.TEMPORARY_REDIRECT, b"", "text/plain", Location=f"/{token}/")
        try:
            response = handle_route([int(text) if re.fullmatch("[0-9]{1,9}", text) else text for text in segments])
        except IndexError:
            return self._send_text(HTTPStatus.NOT_FOUND, "The server has no such episode, step or page.")
        except (OSError, ValueError) as error:
            return self._send_text(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        self._send_body(HTTPStatus.OK, *response)

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self._send_body(status, text.encode(errors="replace"), "text/plain; charset=utf-8", Connection="close")

    def _send_body(self, status: HTTPStatus, body: bytes, content_type: str, **headers: str) -> None:
        self.send_response(status)
        headers |= {
            "Content-Type": content_type,
            "Content-Length": str(len(body)),
            "Cache-Control": "private, max-age=3600" if content_type == "image/png" else "no-store",
            "Content-Security-Policy": CONTENT_SECURITY_POLICY,
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
