"""A WSGI server on one thread that never waits for a client.

Each connection is a generator that yields what it waits for, so an idle or slow client costs a socket and no
thread. The application runs between those waits, and must not block.

The servers of the standard library and of the Prometheus client cannot do that. They give each connection a thread,
with no cap, and their timeout is for one read, so a client that drips bytes keeps its thread for ever. The port is
open to every tenant, and the daemon has a memory budget.
"""

import contextlib
import errno
import io
import logging
import re
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import unquote, urlsplit
from wsgiref.types import WSGIApplication, WSGIEnvironment

from nccl_exporter import limits
from nccl_exporter.outputs.tls import TlsSettings

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_Waits = Generator[int, None, _T]
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(r"([A-Z]+) (\S+) (HTTP/1\.[01])")
_CLIENT_SECONDS = 30.0


@dataclass(eq=False)
class _Client:
    sock: socket.socket
    host: str
    deadline: float
    response_bytes: int = 0
    steps: _Waits[None] = field(init=False)


class WebServer:
    def __init__(self, address: tuple[str, int], app: WSGIApplication, tls: TlsSettings | None) -> None:
        """Bind, or raise OSError. An empty host means every interface."""
        self._app = app
        self._tls = tls
        self._listener = _listen(*address)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._clients: dict[_Client, None] = {}  # oldest first
        self._closed = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the selector.
        if self._thread.is_alive():
            self._thread.join(5)
        self._selector.close()
        self._listener.close()

    def _serve(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select(1.0 if self._clients else None):
                if key.data is None:
                    self._accept()
                elif key.data in self._clients:
                    self._advance(key.data)
            now = time.monotonic()
            for client in [client for client in self._clients if client.deadline < now]:
                self._drop(client)
        for client in list(self._clients):
            self._drop(client)

    def _accept(self) -> None:
        try:
            sock, address = self._listener.accept()
            sock.setblocking(False)
            if self._tls:
                sock = self._tls.context().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._drop_idlest()
                time.sleep(0.01)  # The listener stays readable, so the loop would spin.
            return
        if len(self._clients) >= limits.HTTP_CLIENTS:
            self._drop_idlest()
        client = _Client(sock, address[0], time.monotonic() + _CLIENT_SECONDS)
        client.steps = self._converse(client)
        self._clients[client] = None
        self._selector.register(sock, selectors.EVENT_READ, client)

    def _advance(self, client: _Client) -> None:
        try:
            self._selector.modify(client.sock, next(client.steps), client)
        except (StopIteration, OSError):
            self._drop(client)

    def _drop(self, client: _Client) -> None:
        del self._clients[client]
        self._selector.unregister(client.sock)
        client.steps.close()
        client.sock.close()

    def _drop_idlest(self) -> None:
        """The oldest client goes, and one that is taking its response goes last."""
        if self._clients:
            self._drop(min(self._clients, key=lambda client: client.response_bytes > 0))

    def _converse(self, client: _Client) -> _Waits[None]:
        sock = client.sock
        if self._tls and isinstance(sock, ssl.SSLSocket):
            yield from _retry(sock.do_handshake, selectors.EVENT_READ)
            if not self._tls.admits(sock):
                return
        head = b""
        while not (end := _END_OF_HEAD.search(head)) and len(head) < limits.HTTP_HEAD_BYTES:
            received = yield from _retry(lambda: sock.recv(limits.HTTP_HEAD_BYTES), selectors.EVENT_READ)
            if not received:
                return
            head += received
        if end and end.start() < limits.HTTP_HEAD_BYTES:
            yield from self._send(client, self._answer(head[: end.start()].decode("latin-1"), client))
        else:
            yield from self._send(client, _refusal("431 Request Header Fields Too Large"))
        # Closing with input unread would reset the connection, and could cut the response short.
        sock.shutdown(socket.SHUT_WR)
        while (yield from _retry(lambda: sock.recv(limits.HTTP_HEAD_BYTES), selectors.EVENT_READ)):
            yield selectors.EVENT_READ

    def _send(self, client: _Client, response: bytes) -> _Waits[None]:
        while sum(other.response_bytes for other in self._clients) > limits.HTTP_UNSENT_BYTES:
            self._drop(next(other for other in self._clients if other.response_bytes))
        client.response_bytes = len(response)
        unsent = memoryview(response)
        while unsent:
            sent = yield from _retry(lambda: client.sock.send(unsent), selectors.EVENT_WRITE)  # noqa: B023
            unsent = unsent[sent:]
        client.response_bytes = 0

    def _answer(self, head: str, client: _Client) -> bytes:
        try:
            environ = _parse_request(head)
        except ValueError:
            return _refusal("400 Bad Request")
        environ["REMOTE_ADDR"], environ["SERVER_PORT"] = client.host, str(self.port)
        environ["SERVER_ADDR"] = client.sock.getsockname()[0]
        if isinstance(client.sock, ssl.SSLSocket) and client.sock.getpeercert():
            environ["SSL_CLIENT_VERIFY"] = "SUCCESS"
        environ["wsgi.url_scheme"] = "https" if self._tls else "http"
        try:
            return _call(self._app, environ)
        except Exception:
            log.exception("could not answer a request")
            return _refusal("500 Internal Server Error")


def _listen(host: str, port: int) -> socket.socket:
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    # A name such as localhost has both kinds of address, and IPv4 is the one that always works.
    family, *_, address = min(found, key=lambda candidate: candidate[0] != socket.AF_INET)
    return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::", backlog=1024)


def _retry(operation: Callable[[], _T], event: int) -> _Waits[_T]:
    while True:
        try:
            return operation()
        except ssl.SSLWantReadError:
            yield selectors.EVENT_READ
        except ssl.SSLWantWriteError:
            yield selectors.EVENT_WRITE
        except BlockingIOError:
            yield event


def _parse_request(head: str) -> WSGIEnvironment:
    first, *headers = head.split("\n")
    request = _REQUEST_LINE.fullmatch(first.rstrip("\r"))
    if not request:
        raise ValueError("not an HTTP request")
    url = urlsplit(request[2])
    environ: WSGIEnvironment = {
        "REQUEST_METHOD": request[1],
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote(url.path, "latin-1"),
        "QUERY_STRING": url.query,
        "SERVER_NAME": "localhost",
        "SERVER_PROTOCOL": request[3],
        "wsgi.version": (1, 0),
        "wsgi.input": io.BytesIO(),  # No route takes a body.
        "wsgi.errors": io.StringIO(),
        "wsgi.multithread": False,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }
    for header in headers:
        name, value = header.split(":", 1)
        key = "HTTP_" + name.upper().replace("-", "_")
        environ[key] = f"{environ[key]},{value.strip()}" if key in environ else value.strip()
    return environ


def _call(app: WSGIApplication, environ: WSGIEnvironment) -> bytes:
    started: list[tuple[str, list[tuple[str, str]]]] = []
    body: list[bytes] = []

    def start_response(status: str, headers: list[tuple[str, str]], _: object = None, /) -> Callable[[bytes], None]:
        started.append((status, headers))
        return body.append

    parts = app(environ, start_response)
    try:
        body.extend(parts)
    finally:
        if hasattr(parts, "close"):
            parts.close()
    head = _head(*started[-1], length=sum(map(len, body)))
    return head if environ["REQUEST_METHOD"] == "HEAD" else b"".join([head, *body])


def _head(status: str, headers: list[tuple[str, str]], length: int) -> bytes:
    fields = [f"{name}: {value}\r\n" for name, value in headers if name and name.lower() != "content-length"]
    text = f"HTTP/1.1 {status}\r\n{''.join(fields)}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    return text.encode("latin-1")


def _refusal(status: str) -> bytes:
    return _head(status, [("Content-Type", "text/plain")], len(status) + 1) + f"{status}\n".encode()
