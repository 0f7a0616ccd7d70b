"""A stand-in API server on loopback that speaks TLS, and whose watch a test can feed, end or break."""

import json
import queue
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from lab.toolchain import require

END, CUT = "end", "cut"


def uid(number):
    return f"{number:08x}-0000-4000-8000-000000000000"


def api_pod(number, *, version="1", status=None, **metadata):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "controller": True}
    own = {"uid": uid(number), "namespace": "team", "name": f"train-{number}", "ownerReferences": [owner]}
    return {"metadata": own | {"resourceVersion": version} | metadata, "spec": {}, "status": status or {}}


class ApiServer:
    """Put a (type, object) pair, END or CUT on `events`. `account` is a service account's folder for it."""

    def __init__(self, account):
        self.account = account
        self.pods, self.version, self.refusal = [], "1", None
        self.requests = []
        self.owners, self.owner_requests = {}, []  # specs by path
        self.events = queue.Queue()
        account.mkdir(exist_ok=True)
        self.rotate_token("first")
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", account / "key"]
        subject = ["-subj", "/CN=api", "-addext", "subjectAltName=IP:127.0.0.1", "-out", account / "ca.crt"]
        subprocess.run([require("openssl"), "req", "-x509", *key, *subject], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(account / "ca.crt", account / "key")
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self._server.api = self
        self._server.handle_error = lambda *_: None
        self.environ = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._server.server_port),
        }

    def rotate_token(self, token):
        self.token = token
        (self.account / "token").write_text(f"{token}\n")

    def lists(self):
        return [request for request in self.requests if "watch" not in request]

    def watches(self):
        return [request for request in self.requests if "watch" in request]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.events.put(END)
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        api = self.server.api
        query = dict(parse_qsl(urlsplit(self.path).query))
        status = api.refusal or (200 if self.headers["Authorization"] == f"Bearer {api.token}" else 401)
        if self.path.startswith("/apis/"):
            api.owner_requests.append(self.path)
            status = status if self.path in api.owners else 403
        else:
            api.requests.append(query)
        self.close_connection = True
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if status == 200 and "watch" in query:
            while (event := api.events.get()) != END:
                if event == CUT:
                    self._chunk(b'{"type":"ADDED","obj')
                    return
                self._chunk(json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n")
        elif status == 200 and self.path in api.owners:
            self._chunk(json.dumps({"spec": api.owners[self.path]}).encode())
        elif status == 200:
            self._chunk(json.dumps({"metadata": {"resourceVersion": api.version}, "items": api.pods}).encode())
        self._chunk(b"")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
