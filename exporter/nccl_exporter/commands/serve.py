"""`nccl-exporter serve`: the daemon."""

import gc
import os
import signal
import time

from nccl_exporter import __version__
from nccl_exporter.commands.probe import install_probe
from nccl_exporter.config import UsageError, cannot_listen
from nccl_exporter.daemon.job_task import JobTask
from nccl_exporter.daemon.journal import log, start_logging
from nccl_exporter.daemon.loop import StateLoop
from nccl_exporter.outputs.http import WebServer
from nccl_exporter.outputs.routes import Routes
from nccl_exporter.outputs.tls import load_web_config
from nccl_exporter.settings import Settings
from nccl_exporter.tokens import readable_tokens, server_tokens


def run(settings: Settings) -> int:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    loop = StateLoop(settings)
    if settings.serves_evidence:
        tokens = server_tokens(settings.token, own_only=settings.own_user_only)
    else:
        tokens = readable_tokens(settings.token)  # They are only for `status`, so none is made.
    routes = Routes(
        loop.fresh_snapshot,
        groups=settings.group_metrics,
        evidence=settings.serves_evidence,
        tokens=tokens,
        address=_advertised(settings),
    )
    server = _listen(settings, routes)
    task = None if settings.exit_with is None else JobTask(settings.exit_with, os.environ.get("SLURM_JOB_ID"))
    if settings.probe_install_dir:
        install_probe(settings.probe_install_dir)
    unwritten = start_logging(settings.log_level)
    log.info("nccl-exporter %s on %s, listening on %s:%d", __version__, settings.node, settings.address[0], server.port)
    log.info("following %s", ", ".join([*settings.logs, "the logs of the ranks that it finds"]))
    if tokens:
        log.info("stacks need %s", tokens[0])
    elif settings.serves_evidence:
        log.warning("no token can be read or made, so stacks need a client certificate; --token-file names one")
    gc.freeze()  # Later collections need not walk the imported modules.
    gc.set_threshold(10_000)  # One chunk of a noisy log makes thousands of short-lived objects.
    server.start()
    try:
        loop.run(until=lambda: bool(received) or (task is not None and task.is_over(loop.snapshot)))
        log.info("stopped by %s", signal.Signals(received[0]).name if received else "the end of its job")
    finally:
        server.close()
        for _ in range(50):
            if unwritten.unfinished_tasks:
                time.sleep(0.02)
    if unwritten.unfinished_tasks:
        os._exit(0)  # Nobody reads standard error, and an orderly exit would wait for ever to flush it.
    return 0


def _advertised(settings: Settings) -> str:
    if (ip := settings.advertised_ip) is None:
        return ""
    return f"[{ip}]:{settings.address[1]}" if ip.version == 6 else f"{ip}:{settings.address[1]}"


def _listen(settings: Settings, routes: Routes) -> WebServer:
    try:
        tls = load_web_config(settings.web_config or "")
    except ValueError as error:
        raise UsageError(str(error)) from None
    try:
        return WebServer(settings.address, routes, tls)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(settings.address, error) from None
