"""The HTTP server on loopback, with real certificates."""

import contextlib
import http.client
import shutil
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nccl_exporter import limits
from nccl_exporter.outputs.http import WebServer
from nccl_exporter.outputs.tls import load_web_config
from tests.support.tls import MUTUAL, SERVER, client, get

LARGE = b"x" * (8 * limits.MIB)


def app(environ, start_response):
    if environ["PATH_INFO"] == "/broken":
        raise KeyError("broken")
    start_response("200 OK", [("Content-Type", "text/plain")])
    if environ["PATH_INFO"] == "/large":
        return [LARGE]
    return [f"{environ['PATH_INFO']} {environ['QUERY_STRING']} {environ.get('HTTP_ACCEPT')}".encode()]


@pytest.fixture
def configure(issued, tmp_path):
    def load(text):
        shutil.copytree(issued, tmp_path, dirs_exist_ok=True)
        (tmp_path / "web.yml").write_text(text)
        return load_web_config(str(tmp_path / "web.yml"))

    return load


@contextlib.contextmanager
def serving(tls=None, host="127.0.0.1"):
    with contextlib.closing(WebServer((host, 0), app, tls)) as server:
        server.start()
        yield server.port


def test_requests_reach_the_application():
    with serving() as port:
        assert get(port, "/a%20b?c=d") == (200, b"/a b c=d text/plain")
        assert get(port, "/large", method="HEAD") == (200, b"")
        assert get(port, "/broken")[0] == 500
        assert get(port, "/large") == (200, LARGE)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_an_ipv6_literal():
    with serving(host="::1") as port:
        assert get(port, host="::1")[0] == 200


def test_a_busy_port_is_refused_and_a_closed_one_is_free_at_once():
    with serving() as port:
        get(port)
        with pytest.raises(OSError, match="in use"):
            WebServer(("127.0.0.1", port), app, None)
    WebServer(("127.0.0.1", port), app, None).close()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"nonsense\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nno colon\r\n\r\n", b"400"),
        (b"GET /" + b"a" * 50_000, b"431"),
        (b"GET / HTTP/1.0\n\n", b"200"),
    ],
    ids=["line", "header", "huge", "typed"],
)
def test_odd_requests(request_bytes, status):
    with serving() as port, socket.create_connection(("127.0.0.1", port), 20) as sock:
        sock.sendall(request_bytes)
        assert sock.recv(100).split()[1] == status


@pytest.mark.parametrize("secure", [False, True])
def test_idle_slow_and_reset_clients_block_nobody(configure, issued, secure, capfd, caplog):
    context = client(issued) if secure else None
    with serving(configure(SERVER) if secure else None) as port, contextlib.ExitStack() as stack:
        threads = threading.active_count()
        for number in range(2 * limits.HTTP_CLIENTS):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", port), 20))
            if number % 16 == 0:
                sock = stack.enter_context(context.wrap_socket(sock, server_hostname="server")) if secure else sock
                sock.sendall(b"GET /large HTTP/1.1\r\n\r\n")
            elif number % 4 == 1:
                sock.sendall(b"\x16\x03\x01" if secure else b"GET /met")
            if number % 7 == 0:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.close()
        assert get(port, context=context)[0] == 200
        assert threading.active_count() <= threads
        with ThreadPoolExecutor(50) as scrapers:
            assert set(scrapers.map(lambda _: get(port, context=context)[0], range(100))) == {200}
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_client_certificates(configure, issued):
    with serving(configure(MUTUAL + "  client_allowed_sans: [prometheus]\n")) as port:
        for name in (None, "stranger", "other"):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                get(port, context=client(issued, name))
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            get(port)
        assert get(port, "/large", client(issued, "prometheus")) == (200, LARGE)


def test_a_renewed_certificate_is_served_once_its_key_is_there_too(configure, issued, tmp_path, caplog):
    with serving(configure(SERVER)) as port:
        shutil.copy(issued / "renewed.crt", tmp_path / "server.crt")
        assert get(port, context=client(issued))[0] == 200
        assert "keeping the previous" in caplog.text
        shutil.copy(issued / "renewed.key", tmp_path / "server.key")
        assert get(port, context=client(issued, trusts="renewed"))[0] == 200


def test_the_least_version_is_enforced(configure, issued):
    context = client(issued)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with serving(configure(SERVER + "  min_version: TLS13\n")) as port, pytest.raises(ssl.SSLError):
        get(port, context=context)


@pytest.mark.parametrize("text", ["", "# nothing\n", "tls_server_config:\n", "\ufefftls_server_config: {}\r\n"])
def test_a_file_that_sets_nothing_means_plain_http(configure, text):
    assert configure(text) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("basic_auth_users: {a: b}", "basic_auth_users is not supported"),
        (SERVER + "  cipher_suites: []", "cipher_suites is not supported"),
        (SERVER + "  min_version: TLS10", "TLS10 is not supported"),
        (SERVER + "  min_version: TLS13\n  max_version: TLS12", "above max_version"),
        (SERVER + "  client_auth_type: RequireAnyClientCert", "RequireAnyClientCert is not supported"),
        (SERVER + "  client_ca_file: clients.crt", "set together"),
        (SERVER + "  client_allowed_sans: [a]", "needs client_auth_type"),
        (MUTUAL + "  client_allowed_sans: a", "must be a list"),
        (MUTUAL.replace("clients.crt", "web.yml"), "no PEM certificate"),
        (SERVER.replace("server.key", "other.key"), "not a matching"),
        (SERVER.replace("server.key", "locked.key"), "encrypted"),
        (SERVER.replace("server.key", "none.key"), "none.key: No such file"),
        ("tls_server_config: {cert_file: server.crt}", "key_file is missing"),
        ("tls_server_config: {cert_file: 1}", "must be a string"),
        ("- a", "must be a mapping"),
        ("a: b\n\tc: d", "not valid YAML at line 2"),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(configure, text, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        configure(text)
    assert "\n" not in str(refusal.value)
