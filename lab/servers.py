"""Starting servers on loopback, and waiting for them."""

import itertools
import os
import socket
import socketserver
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Each process goes round from a place of its own, so that tests which run side by side keep apart.
_PORTS = itertools.islice(itertools.cycle(range(11_000, 28_000)), os.getpid() * 2_111 % 17_000, None)
# It only ends the wait for a server that hangs. A shared machine may stand still for some seconds.
_ANSWER_WITHIN = 30


def free_port():
    """From below the kernel's own range, in which any connection may take a port before its server has started."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def fetch_bytes(url, timeout=_ANSWER_WITHIN):
    with _DIRECT.open(url, timeout=timeout) as response:
        return response.read()


def fetch(url, timeout=_ANSWER_WITHIN):
    return fetch_bytes(url, timeout).decode()


def wait_until(condition, what, timeout=60, interval=0.2):
    """Return the condition's first true value. A server that is not listening yet counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        if time.monotonic() > deadline:
            raise AssertionError(f"after {timeout} s, still waiting for {what() if callable(what) else what}")
        time.sleep(interval)


@contextmanager
def sink():
    """An object store that reads whatever it is sent, and answers `get` without end. Gives its port."""

    class Drain(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                while data := self.request.recv(1 << 16):
                    while data == b"get":
                        self.request.sendall(bytes(1 << 14))
                        time.sleep(0.1)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Drain) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def once_ready(server, is_ready, timeout=120):
    """For the `__enter__` of a server that has a `process` and a `log`. One that does not start is cleaned up."""
    try:
        wait_until(lambda: server.process.poll() is not None or is_ready(), lambda: f"a start: {server.log}", timeout)
        assert server.process.poll() is None, server.log
    except BaseException:
        server.__exit__()
        raise
    return server
