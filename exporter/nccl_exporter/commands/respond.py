"""`nccl-exporter respond`: its flags, and the wiring of its parts."""

import argparse
import asyncio
import gc
import os
import re
import signal
import time
from collections.abc import Collection
from contextlib import AsyncExitStack, closing
from pathlib import Path

from aiohttp import web
from prometheus_client import disable_created_metrics

from nccl_exporter import __version__
from nccl_exporter.config import (
    Parser,
    UsageError,
    add_client_settings,
    add_log_level,
    add_web_settings,
    cannot_listen,
    checked,
)
from nccl_exporter.daemon.journal import log, start_logging
from nccl_exporter.outputs.tls import TlsSettings, load_web_config
from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.responder.access import Access
from nccl_exporter.responder.actions import kubernetes, slurm
from nccl_exporter.responder.actions.actor import Actor, Policy
from nccl_exporter.responder.actions.kubernetes_api import KubernetesApi
from nccl_exporter.responder.actions.plan import Scheduler, SchedulerError
from nccl_exporter.responder.actions.silences import Silences
from nccl_exporter.responder.job_poller import JobPoller
from nccl_exporter.responder.metrics import Counters
from nccl_exporter.responder.page_history import PageHistory
from nccl_exporter.responder.recorder import Recorder
from nccl_exporter.responder.records import Action
from nccl_exporter.responder.sight import Sight
from nccl_exporter.responder.store import StorageError, Store, journal
from nccl_exporter.responder.store.retention import Retention, prune
from nccl_exporter.responder.web import Routes, renewing_context
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import load_client
from nccl_exporter.sources.remote.prometheus import Prometheus
from nccl_exporter.tokens import Token, readable_tokens, server_tokens

_PRUNE_EVERY = 10.0
_DESCRIPTION = """\
Receive Alertmanager's pages at /webhook, keep each incident with its evidence, and show them.
It acts on a job or a node only with --actions.

Each flag is also an environment variable: --storage.path is NCCL_RESPONDER_STORAGE_PATH."""


def parser() -> Parser:
    # The daemon's variables would open the responder on the daemon's port, and on every interface.
    parser = Parser("nccl-exporter respond", _DESCRIPTION, "NCCL_RESPONDER_", usage="%(prog)s [FLAGS]")
    add = parser.setting
    duration = {"type": checked(parse_duration), "metavar": "DURATION"}
    count = {"type": checked(_count), "metavar": "N"}
    add("--prometheus", "the Prometheus that scrapes the nodes and has the rules", required=True, metavar="URL")
    add("--storage.path", "the folder of the database", dest="folder", required=True, type=Path, metavar="DIR")
    add("--storage.retention.time", "how long incidents are kept", dest="kept_for", default="90d", **duration)
    add(
        "--storage.retention.size",
        "past this, the oldest bundles are dropped, and then the oldest incidents",
        dest="size_cap",
        default="2GB",
        type=checked(_size),
        metavar="SIZE",
    )
    add_web_settings(parser, "127.0.0.1:10129")
    add("--cluster", "the `cluster` label of the one cluster to serve, where Prometheus has several", metavar="NAME")
    add("--timeout", "for each node's answer", default="5s", **duration)
    add("--interval", "how often to look at a job whose incident is open", default="10s", **duration)
    add_client_settings(parser)
    add("--actions", f"any of {', '.join(Action)}, with commas", type=checked(_actions), default=(), metavar="LIST")
    add("--actions.dry-run", "only record what would have been done", dest="is_dry_run", action="store_true")
    add(
        "--actions.namespaces",
        "Slurm accounts or Kubernetes namespaces whose jobs count as opted in, with commas",
        dest="namespaces",
        type=_words,
        default=(),
        metavar="LIST",
    )
    add("--actions.after", "how long a stall must have lasted, besides paging", dest="after", default="30s", **duration)
    add("--actions.job-budget", "incidents of one job to act on in an hour", dest="per_job", default="2", **count)
    add("--actions.cluster-budget", "incidents in all to act on in an hour", dest="in_all", default="10", **count)
    add("--actions.requeue-delay", "how soon a requeued job may start", dest="requeue_delay", default="5s", **duration)
    add(
        "--alertmanager",
        "where to look for silences, with commas (default: the Alertmanagers that Prometheus sends to)",
        dest="alertmanagers",
        type=_words,
        default=(),
        metavar="URLS",
    )
    add(
        "--alertmanager.config.file",
        "TLS settings and credentials for those",
        dest="alertmanager_config",
        metavar="FILE",
    )
    add_log_level(parser)
    return parser


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _actions(text: str) -> list[Action]:
    if unknown := set(_words(text)) - set(Action):
        raise ValueError(f"{min(unknown)!r} is not an action; there are {', '.join(Action)}")
    return list(map(Action, _words(text)))


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)


def _size(text: str) -> int:
    """In powers of two, as Prometheus has them."""
    if not (size := re.fullmatch(r"([1-9][0-9]{0,8}) ?([MGT])i?B?", text.strip())):
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GB")
    return int(size[1]) << 10 * "  MGT".index(size[2])


def run(args: argparse.Namespace) -> int:
    os.umask(0o077)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        tls = load_web_config(args.web_config or "")
        prometheus = Prometheus(args.prometheus, load_client(args.prometheus_config), args.timeout)
        tokens = server_tokens(args.token)
        nodes = load_client(args.nodes_config, readable_tokens(args.token))
        poller = JobPoller(prometheus, args.cluster, nodes, args.timeout)
        silences = Silences(prometheus, args.alertmanagers, load_client(args.alertmanager_config), args.cluster)
        schedulers = _schedulers(args.actions, args.namespaces, args.requeue_delay)
        store = Store(args.folder)
    except (ValueError, InputError, SchedulerError, StorageError) as error:
        raise UsageError(str(error)) from None
    with closing(store):
        gc.set_threshold(100_000)  # A large job's report would otherwise spend a fifth of its time in the collector.
        asyncio.run(
            _serve(args, store, poller, PageHistory(prometheus, args.cluster), schedulers, silences, tls, tokens)
        )
    return 0


def _schedulers(actions: Collection[Action], namespaces: list[str], requeue_delay: float) -> dict[Action, Scheduler]:
    on_slurm = [action for action in actions if action in slurm.ACTIONS]
    if on_slurm and len(on_slurm) < len(actions):
        raise UsageError("--actions mixes Slurm's with Kubernetes's; one responder serves one scheduler")
    if on_slurm:
        return dict.fromkeys(actions, slurm.Slurm(namespaces, requeue_delay))
    return dict.fromkeys(actions, kubernetes.Kubernetes(KubernetesApi(), namespaces)) if actions else {}


async def _serve(
    args: argparse.Namespace,
    store: Store,
    poller: JobPoller,
    history: PageHistory,
    schedulers: dict[Action, Scheduler],
    silences: Silences,
    tls: TlsSettings | None,
    tokens: list[Token],
) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    counters, budget = Counters(schedulers), journal.Budget(args.per_job, args.in_all)
    actor = Actor(store, schedulers, Policy(budget, args.after, args.is_dry_run), counters, silences.require_none)
    recorder = Recorder(store, poller, history, actor, counters, args.interval)
    access = Access(tokens, listens_on=lambda: [address[0] for address in runner.addresses])
    app = Routes(store, recorder, Sight(poller.check_sight), counters, budget, args.cluster).application(access, tls)
    runner: web.AppRunner = web.AppRunner(app, access_log=None, shutdown_timeout=5, keepalive_timeout=75)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(recorder.stop)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, port = args.address
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=renewing_context(tls) if tls else None).start()
        except (OSError, UnicodeError) as error:
            raise cannot_listen(args.address, error) from None
        start_logging(args.log_level)
        log.info("nccl-exporter %s responds on %s:%d, with %s", __version__, host, runner.addresses[0][1], store.path)
        log.info("actions: %s%s", ", ".join(schedulers) or "none", " (dry run)" if args.is_dry_run else "")
        log.info("signing in takes %s", tokens[0] if tokens else "a client certificate: no token can be read or made")
        stack.callback(asyncio.create_task(_tidy(store, Retention(args.kept_for, args.size_cap))).cancel)
        try:
            await recorder.resume()
        except StorageError as error:
            log.warning("%s", error)  # It stays up, so that /healthz can say so.
        await stopped.wait()


async def _tidy(store: Store, retention: Retention) -> None:
    """A full disk must not keep the responder from starting, or from showing what it has."""
    started, said = time.time(), ""
    while True:
        try:
            while await store.delete(lambda db, most: prune(db, retention, time.time(), most)):
                pass
            await store.write(lambda db: journal.mark_interrupted(db, started))
        except StorageError as error:
            if str(error) != said:
                log.warning("%s", said := str(error))
        await asyncio.sleep(_PRUNE_EVERY)
