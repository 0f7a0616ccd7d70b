"""The HTTP routes. Each reads the latest snapshot and waits on nothing."""

import time
from collections.abc import Callable, Iterable
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app

from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.outputs.metrics.exposition import SnapshotCollector
from nccl_exporter.outputs.summary import summarise

STALE_AFTER = 30.0
_TEXT = "text/plain; charset=utf-8"


class Routes:
    def __init__(
        self,
        latest: Callable[[], Snapshot],
        *,
        groups: bool = True,
        evidence: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._latest = latest
        self._serves_evidence = evidence
        self._clock = clock
        registry = CollectorRegistry(auto_describe=False)
        registry.register(SnapshotCollector(latest, groups=groups, clock=clock))
        ProcessCollector(registry=registry)
        self._metrics = make_wsgi_app(registry)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path, method = environ.get("PATH_INFO", "/"), environ["REQUEST_METHOD"]
        alive = self._clock() - self._latest().at.mono < STALE_AFTER
        if method not in ("GET", "HEAD"):
            status, kind, body = "405 Method Not Allowed", _TEXT, b"only GET and HEAD\n"
        elif not alive:
            # Old states served as current would be a lie that Prometheus cannot see through.
            status, kind, body = "503 Service Unavailable", _TEXT, b"the state loop has stopped\n"
        elif path == "/metrics":
            chunks: Iterable[bytes] = self._metrics({**environ, "REQUEST_METHOD": "GET"}, start_response)
            return chunks if method == "GET" else []
        else:
            status, kind, body = self._page(path, environ.get("QUERY_STRING", ""))
        headers = [
            ("Content-Type", kind),
            ("Content-Length", str(len(body))),
            ("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'"),
            ("X-Content-Type-Options", "nosniff"),
        ]
        start_response(status, headers + ([("Allow", "GET, HEAD")] if status.startswith("405") else []))
        return [body] if method != "HEAD" else []

    def _page(self, path: str, query: str) -> tuple[str, str, bytes]:
        if path == "/healthz":
            return "200 OK", _TEXT, b"ok\n"
        if path == "/status":
            return "200 OK", "application/json", msgspec.json.encode(summarise(self._latest()))
        if path == "/evidence":
            return self._evidence(dict(parse_qsl(query)).get("job"))
        if path == "/":
            from nccl_exporter.outputs.landing import landing_page  # Most daemons never serve it.

            return "200 OK", "text/html; charset=utf-8", landing_page(summarise(self._latest()))
        return "404 Not Found", _TEXT, b"not found\n"

    def _evidence(self, job: str | None) -> tuple[str, str, bytes]:
        if not self._serves_evidence:
            return "403 Forbidden", _TEXT, b"switched off by --no-web.evidence\n"
        from nccl_exporter.inspection.wire import encode_node
        from nccl_exporter.outputs.evidence import node_evidence

        return "200 OK", "application/json", encode_node(node_evidence(self._latest(), self._clock(), job))
