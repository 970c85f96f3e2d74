"""A websocket proxy between openpi clients and their policy server. It sends a client only filtered actions."""

import logging
import socket
import threading
import time
from contextlib import suppress

from websockets import CloseCode, ConnectionClosed, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import Server, ServerConnection, serve
from websockets.uri import parse_uri

from latentcbf.integrations.openpi_config import ProxyConfig
from latentcbf.integrations.openpi_messages import decode_message, encode_message
from latentcbf.integrations.openpi_session import ClientSession
from latentcbf.runtime.filter import RuntimeFilter

MAX_CLOSE_REASON_BYTES = 123  # from RFC 6455
CLOSE_TIMEOUT_SECONDS = 1.0

logger = logging.getLogger("latentcbf")


def validate_upstream(url: str | None) -> str:
    """Return `url`. Raises `ValueError` unless it is a websocket URL."""
    try:
        parse_uri(url or "")
    except (InvalidURI, ValueError):
        raise ValueError(f"serve.upstream must be the policy server's URL, as ws://HOST:PORT, got {url!r}") from None
    return url or ""


class FilterProxy:
    """Gives each client its own connection to `config.upstream`, and its own copy of `safety_filter`."""

    def __init__(self, safety_filter: RuntimeFilter, config: ProxyConfig) -> None:
        self.safety_filter, self.config, self.upstream_url = safety_filter, config, validate_upstream(config.upstream)
        if not {*(config.observation_keys or ())} <= safety_filter.spec.shapes.keys():
            raise ValueError(
                f"serve.observation_keys must have keys among {[*safety_filter.spec.shapes]}, "
                f"got {[*(config.observation_keys or ())]}"
            )
        self._max_message_bytes = round(config.max_message_megabytes * 2**20)
        self._filter_lock = threading.Lock()  # the copies share one back end and one log file

    def create_server(self) -> Server:
        """Return a server that listens at `config.host` and `config.port`. Call its `serve_forever()`."""
        return serve(
            self._serve_client,
            self.config.host,
            self.config.port,
            family=socket.AF_INET6 if ":" in self.config.host else socket.AF_INET,
            origins=[None],  # a browser always sends an origin, and a web page could otherwise reach loopback
            compression=None,
            max_size=self._max_message_bytes,
            max_queue=2,
            close_timeout=CLOSE_TIMEOUT_SECONDS,
        )

    def _serve_client(self, client: ServerConnection) -> None:
        """Relay requests until either side closes. Any error is reported to the client, and ends the connection."""
        has_metadata = False
        try:
            with self._connect_upstream(client) as upstream:
                client.send(encode_message(self._query_upstream(upstream)))
                has_metadata = True
                with self._filter_lock:
                    session = ClientSession(self.safety_filter.copy(), self.config)
                for payload in client:
                    request_time, request = time.monotonic(), decode_message(payload, "the observation")
                    reply = self._query_upstream(upstream, payload)
                    with self._filter_lock:
                        filtered_reply = session.filter_reply(request, reply, request_time)
                    client.send(encode_message(filtered_reply))
        except ConnectionClosed as error:  # of the client; that of the upstream is raised as a ConnectionError
            if error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG:
                logger.error("latentcbf: a request exceeds serve.max_message_megabytes: %s", error.sent.reason)
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError)
            message = f"latentcbf: {error if is_expected else repr(error)}"
            logger.error(message, exc_info=not is_expected)
            with suppress(ConnectionClosed):
                if has_metadata:  # an openpi client raises a text frame as an error, except in place of the metadata
                    client.send(message)
                client.close(
                    CloseCode.INTERNAL_ERROR, message.encode()[:MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
                )

    def _connect_upstream(self, client: ServerConnection) -> ClientConnection:
        """Open a connection to the policy server, with the API key of `client`."""
        keys = client.request.headers.get_all("Authorization") if client.request else []
        try:
            return connect(
                self.upstream_url,
                additional_headers=[("Authorization", key) for key in keys],
                proxy=None,
                compression=None,
                max_size=self._max_message_bytes,
                open_timeout=self.config.upstream_timeout,
                close_timeout=CLOSE_TIMEOUT_SECONDS,
                ping_interval=None,  # openpi's server answers no ping during inference
            )
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"cannot connect to serve.upstream: {error}") from error

    def _query_upstream(self, upstream: ClientConnection, payload: bytes | str | None = None) -> dict:
        """Send `payload`, if there is one, and return the policy server's next message."""
        try:
            if payload is not None:
                upstream.send(payload)
            reply = upstream.recv(self.config.upstream_timeout)
        except TimeoutError:
            raise TimeoutError(
                f"the policy server must reply within serve.upstream_timeout, {self.config.upstream_timeout:g} s"
            ) from None
        except ConnectionClosed as error:
            raise ConnectionError(f"the connection to the policy server is closed: {error}") from error
        if isinstance(reply, str):
            raise ConnectionError(f"the policy server failed: {reply}")
        return decode_message(reply, "the policy server's reply")
