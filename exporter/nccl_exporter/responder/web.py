"""The responder's routes."""

import asyncio
import logging
import math
import ssl
import time
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from nccl_exporter import limits
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.outputs.tls import TlsSettings
from nccl_exporter.responder import api, pages
from nccl_exporter.responder.access import Access
from nccl_exporter.responder.metrics import Counters
from nccl_exporter.responder.query import Query, parse_query
from nccl_exporter.responder.recorder import Delivery, Recorder
from nccl_exporter.responder.records import Incident
from nccl_exporter.responder.sight import Sight
from nccl_exporter.responder.store import StorageError, Store, incidents, journal
from nccl_exporter.responder.webhook import paged_jobs
from nccl_exporter.text import printable

log = logging.getLogger(__name__)

_BODY_SECONDS = 30
_WORST_FIRST = (Delivery.RETRY, Delivery.UNKNOWN_JOB, Delivery.RECORDED)
_NUMBER = "{id:[0-9]{1,18}}"
_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Referrer-Policy": "no-referrer"}


class Routes:
    def __init__(
        self,
        store: Store,
        recorder: Recorder,
        sight: Sight,
        counters: Counters,
        budget: journal.Budget,
        cluster: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._store, self._recorder, self._counters = store, recorder, counters
        self._sight = sight
        self._budget, self._cluster, self._clock = budget, cluster, clock
        self._scraping, self._rendering = asyncio.Lock(), asyncio.Semaphore(2)
        self._has_refused_a_webhook = False

    def application(self, access: Access, tls: TlsSettings | None = None) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if tls and not tls.admits(request.get_extra_info("ssl_object")):
                raise web.HTTPForbidden(text="this client certificate is not among the allowed\n")
            if not await access.admits(request):
                raise self._challenge(request)
            try:
                return await handler(request)
            except StorageError as error:
                raise web.HTTPServiceUnavailable(text=f"{error}\n") from None

        async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        app = web.Application(middlewares=[guard], client_max_size=limits.WEBHOOK_BYTES)
        app.on_response_prepare.append(add_headers)
        app.add_routes(
            [
                web.post("/webhook", self._webhook),
                web.get("/", self._overview),
                web.get("/incidents/find", self._find),
                web.get(f"/incidents/{_NUMBER}", self._report),
                web.get(f"/incidents/{_NUMBER}/bundle.json.gz", self._bundle),
                web.get("/api/incidents", self._api_list),
                web.get(f"/api/incidents/{_NUMBER}", self._api_one),
                web.get("/metrics", self._metrics),
                web.get("/healthz", self._health),
            ]
        )
        return app

    def _challenge(self, request: web.Request) -> web.HTTPUnauthorized:
        if request.path == "/webhook":
            self._counters.webhooks.labels("unauthorized").inc()
            if not self._has_refused_a_webhook:
                log.warning("a webhook came without the token; Alertmanager's receiver needs it in http_config")
            self._has_refused_a_webhook = True
            self._sight.note_miss("it came without the token")
        text = "Sign in with any user name, and the responder's token as the password. Its log names the file.\n"
        return web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": 'Basic realm="nccl-exporter"'})

    async def _webhook(self, request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                jobs = paged_jobs(await request.read(), self._cluster)
        except (ValueError, TimeoutError, web.RequestPayloadError, web.HTTPRequestEntityTooLarge) as error:
            self._counters.webhooks.labels("malformed").inc()
            if isinstance(error, web.HTTPRequestEntityTooLarge):
                raise
            raise web.HTTPBadRequest(text=printable(str(error) or "the body did not arrive", 400) + "\n") from None
        answers = await asyncio.gather(*map(self._recorder.deliver, jobs))
        results = {result for result, _ in answers}
        overall = next((each for each in _WORST_FIRST if each in results), Delivery.IGNORED)
        self._counters.webhooks.labels(overall).inc()
        lines = [f"{job_title(*job)}: {': '.join(answer)}" for job, answer in zip(jobs, answers, strict=True)]
        if overall in (Delivery.RETRY, Delivery.UNKNOWN_JOB):
            log.warning("%s", miss := printable(lines[[result for result, _ in answers].index(overall)], 800))
            self._sight.note_miss(miss)
        text = "".join(f"{printable(line, 800)}\n" for line in lines or ["no page about a job is in it"])
        return web.Response(text=text, status=503 if overall is Delivery.RETRY else 200)

    async def _overview(self, request: web.Request) -> web.Response:
        query = self._query(request, period=pages.USUAL_PERIOD, limit=pages.ROWS)
        reading = self._store.read(partial(pages.read_overview, query=query))
        found, problems = await asyncio.gather(reading, self._sight.problems())
        return _html(pages.overview(query, found, problems, self._sight.last_miss))

    async def _find(self, request: web.Request) -> web.Response:
        """Where a page links to, since it is sent before its incident has a number."""
        key = JobKey(request.query.get("namespace", ""), request.query.get("job", ""))
        if "failed" in request.query:
            search = partial(incidents.failed_at, key=key, time=_time(request.query["failed"]))
        else:
            sent = _time(request.query["at"]) if request.query.get("at") else self._clock()
            since = _time(request.query["since"]) if "since" in request.query else None
            search = partial(incidents.paged_at, key=key, time=sent, since=since)
        if found := await self._store.read(search):
            raise web.HTTPFound(str(found.id))
        return _html(pages.not_recorded(key), status=404)

    async def _report(self, request: web.Request) -> web.Response:
        incident = await self._incident(request)
        actions = await self._store.read(lambda db: journal.of_incident(db, incident.id))
        async with self._rendering:  # A large job's report takes a second, and a hundred MiB.
            bundle = await self._store.read(lambda db: incidents.gzipped_bundle(db, incident.id))
            return _html(await asyncio.to_thread(pages.report, incident, actions, bundle))

    async def _bundle(self, request: web.Request) -> web.Response:
        incident = await self._incident(request)
        if not (bundle := await self._store.read(lambda db: incidents.gzipped_bundle(db, incident.id))):
            raise web.HTTPNotFound(text="it has no bundle; its report says why\n")
        headers = {"Content-Disposition": f'attachment; filename="incident-{incident.id}.json.gz"'}
        return web.Response(body=bundle, content_type="application/gzip", headers=headers)

    async def _api_list(self, request: web.Request) -> web.Response:
        query = self._query(request, period="all", limit=api.MOST_LISTED)
        return web.json_response(await self._store.read(partial(api.listed, query=query)))

    async def _api_one(self, request: web.Request) -> web.Response:
        incident = await self._incident(request)
        return web.json_response(await self._store.read(partial(api.one, incident=incident)))

    async def _metrics(self, _: web.Request) -> web.Response:
        def read(db: Connection) -> None:
            self._counters.read(db, self._budget, self._clock())

        async with self._scraping:
            await self._store.read(read)
            self._counters.storage_failing.set(self._store.write_failed)
            body = generate_latest(self._counters.registry)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _health(self, _: web.Request) -> web.Response:
        """A restart would not help with Prometheus or a full disk, so neither counts."""
        await self._store.read(incidents.read_all_tables)
        return web.Response(text="ok\n")

    async def _incident(self, request: web.Request) -> Incident:
        if not (incident := await self._store.read(lambda db: incidents.by_id(db, int(request.match_info["id"])))):
            raise web.HTTPNotFound(text="there is no such incident, or it is past its retention\n")
        return incident

    def _query(self, request: web.Request, period: str, limit: int) -> Query:
        try:
            return parse_query(request.query, self._clock(), period, limit)
        except ValueError as error:
            raise web.HTTPBadRequest(text=printable(str(error), 400) + "\n") from None


def _time(text: str) -> float:
    """What is no number matches no incident."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _html(text: str, status: int = 200) -> web.Response:
    return web.Response(text=text, content_type="text/html", status=status)


def renewing_context(tls: TlsSettings) -> ssl.SSLContext:
    """asyncio keeps one context for good, so each connection is moved to the current one as its handshake begins."""
    context = tls.context()
    context.sni_callback = lambda connection, *_: setattr(connection, "context", tls.context())
    return context
