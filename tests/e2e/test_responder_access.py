"""Who gets into the responder."""

import base64
import ctypes
import http.client
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lab.responder import Responder, delivery
from lab.servers import free_port
from nccl_exporter.responder import access

TOKEN = "a-token-of-enough-characters"
GUARDED = ["/", "/incidents/1", "/incidents/find", "/incidents/1/bundle.json.gz", "/api/incidents", "/api/incidents/1"]
# The tests listen on loopback alone, so this responder is made to believe that it does not.
AS_IF_BEYOND_LOOPBACK = """
import sys
from nccl_exporter import cli
from nccl_exporter.responder.access import Access
build = Access.__init__
Access.__init__ = lambda self, tokens, listens_on: build(self, tokens, lambda: [*listens_on(), "0.0.0.0"])
sys.exit(cli.main())
"""


def start(folder, **options):
    (folder / "token").write_text(TOKEN)
    return Responder(f"http://127.0.0.1:{free_port()}", folder / "data", f"--token-file={folder}/token", **options)


def ask(responder, path, authorization=None, sock=None):
    with closing(http.client.HTTPConnection("127.0.0.1", responder.port, timeout=60)) as connection:
        connection.sock = sock
        method, body = ("POST", delivery()) if path == "/webhook" else ("GET", None)
        connection.request(method, path, body, {"Authorization": authorization} if authorization else {})
        return connection.getresponse()


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


def test_beyond_loopback_all_but_the_metrics_need_the_token_as_a_browser_or_alertmanager_sends_it(tmp_path):
    with start(tmp_path, command=(sys.executable, "-c", AS_IF_BEYOND_LOOPBACK)) as responder:
        for path in (*GUARDED, "/webhook"):
            for wrong in (None, "Bearer ", "Bearer é", "Basic %", basic(f"{TOKEN}:"), f"Bearer {TOKEN}x"):
                refusal = ask(responder, path, wrong)
                assert (refusal.status, refusal.getheader("WWW-Authenticate", "")[:6]) == (401, "Basic ")
            assert {ask(responder, path, each).status for each in (f"Bearer {TOKEN}", basic(f"me:{TOKEN}"))} <= {
                200,
                404,
            }
        assert ask(responder, "/healthz").status == 200
        metrics = responder.scrape()
        assert metrics.value("nccl_responder_webhooks_total", result="unauthorized") == 6
        assert (responder.log.count("without the token"), TOKEN in responder.log + metrics.text) == (1, False)


def connect_as_nobody(port):
    def make():
        ctypes.CDLL(None).setfsuid(65534)  # of this thread alone, and a socket belongs to it
        return socket.create_connection(("127.0.0.1", port))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
def test_on_loopback_another_user_of_the_machine_needs_the_token_and_alertmanager_does_not(tmp_path):
    with start(tmp_path) as responder:

        def as_nobody(path, authorization=None):
            return ask(responder, path, authorization, connect_as_nobody(responder.port)).status

        assert set(map(as_nobody, GUARDED)) == {401}
        assert (as_nobody("/webhook"), as_nobody("/", basic(f":{TOKEN}")), ask(responder, "/").status) == (200,) * 3


def test_a_client_that_has_hung_up_is_nobody():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ends = client.getsockname(), server.getsockname()
        assert access._user_of(*ends) == os.geteuid()
        client.close()
        assert access._user_of(*ends) is None
