"""The HTTP routes. Each reads the latest snapshot, and touches no job."""

import time
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder, gzip_accepted

from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.outputs.gate import Gate
from nccl_exporter.outputs.metrics.exposition import series
from nccl_exporter.outputs.metrics.scrape import Scrape
from nccl_exporter.outputs.public import without_code
from nccl_exporter.outputs.render_cache import RenderCache
from nccl_exporter.outputs.summary import NodeSummary, summarise
from nccl_exporter.tokens import Token

STALE_AFTER = 30.0
_TEXT = "text/plain; charset=utf-8"
_Headers = list[tuple[str, str]]
_Answer = tuple[str, _Headers, list[bytes]]


class Routes:
    def __init__(
        self,
        latest: Callable[[], Snapshot],
        *,
        groups: bool = True,
        evidence: bool = True,
        tokens: Sequence[Token] = (),
        address: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`address` is where others reach this daemon, if it was told."""
        self._cache, self._gate = RenderCache(latest, clock), Gate(tokens)
        self._groups, self._serves_evidence, self._address = groups, evidence, address
        self._clock = clock
        self._process = ProcessCollector(registry=None)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        status, headers, body = self._answer(environ)
        headers += [
            ("Content-Length", str(sum(map(len, body)))),
            ("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'"),
            ("X-Content-Type-Options", "nosniff"),
        ]
        start_response(status, headers)
        return body if environ["REQUEST_METHOD"] != "HEAD" else []

    def _answer(self, environ: WSGIEnvironment) -> _Answer:
        path = environ.get("PATH_INFO", "/")
        self._cache.refresh()
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return _text("405 Method Not Allowed", "only GET and HEAD", ("Allow", "GET, HEAD"))
        if self._age() >= STALE_AFTER:
            # Old states served as current would be a lie that Prometheus cannot see through.
            return _text("503 Service Unavailable", "the state loop has stopped")
        if path == "/healthz":
            return _text("200 OK", "ok")
        if path == "/metrics":
            return self._metrics(environ)
        if path == "/evidence" and not self._serves_evidence:
            return _text("403 Forbidden", "switched off by --no-web.evidence")
        if path in ("/", "/status", "/evidence"):
            return self._guarded(path, environ)
        return _text("404 Not Found", "not found")

    def _age(self) -> float:
        return self._clock() - self._cache.snapshot.at.mono

    def _metrics(self, environ: WSGIEnvironment) -> _Answer:
        _, kind = choose_encoder(environ.get("HTTP_ACCEPT", ""))
        # No name of ours needs escaping, so each format's versions have one body.
        is_openmetrics, is_gzipped = "openmetrics" in kind, gzip_accepted(environ.get("HTTP_ACCEPT_ENCODING", ""))
        snapshot = self._cache.snapshot

        def render() -> Scrape:
            found = series(snapshot, groups=self._groups, address=self._address)
            return Scrape(found, self._process.collect(), is_openmetrics=is_openmetrics, is_gzipped=is_gzipped)

        scrape = self._cache.get(("/metrics", is_openmetrics, is_gzipped), render)
        headers = [("Content-Type", kind), *([("Content-Encoding", "gzip")] if is_gzipped else [])]
        return "200 OK", headers, scrape.body(snapshot.at.wall + self._age())

    def _guarded(self, path: str, environ: WSGIEnvironment) -> _Answer:
        """These show more to whoever has a credential."""
        is_trusted = self._gate.admits(environ)
        if path == "/evidence":
            body = self._evidence(dict(parse_qsl(environ.get("QUERY_STRING", ""))).get("job"), is_trusted)
        else:
            body = self._cache.get((path, is_trusted), lambda: _page(path, summarise(self._seen_by(is_trusted))))
        kind = "text/html; charset=utf-8" if path == "/" else "application/json"
        headers = [("Content-Type", kind), ("Cache-Control", "no-store")]
        return "200 OK", headers + ([] if is_trusted else self._gate.invitation), [body]

    def _seen_by(self, is_trusted: bool) -> Snapshot:
        snapshot = self._cache.snapshot
        return snapshot if is_trusted else self._cache.get("public", lambda: without_code(snapshot))

    def _evidence(self, job: str | None, is_trusted: bool) -> bytes:
        from nccl_exporter.outputs.evidence import Evidence  # Most daemons never serve it.

        snapshot = self._seen_by(is_trusted)
        evidence = self._cache.get(("/evidence", is_trusted), lambda: Evidence(snapshot, is_limited=not is_trusted))
        return evidence.encode(self._clock(), job)


def _page(path: str, summary: NodeSummary) -> bytes:
    if path == "/status":
        return msgspec.json.encode(summary)
    from nccl_exporter.outputs.landing import landing_page  # Most daemons never serve it.

    return landing_page(summary)


def _text(status: str, text: str, *headers: tuple[str, str]) -> _Answer:
    return status, [("Content-Type", _TEXT), *headers], [f"{text}\n".encode()]
