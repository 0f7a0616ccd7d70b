"""Finds the nodes that `inspect` was pointed at, and asks them."""

import argparse
import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from nccl_exporter.inspection.formats import NodeEvidence, UnseenNode
from nccl_exporter.outputs.inspected import findings
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client, load_client
from nccl_exporter.sources.remote.cluster_tokens import cluster_tokens
from nccl_exporter.sources.remote.nodes import NodeAsker
from nccl_exporter.sources.remote.prometheus import Prometheus
from nccl_exporter.sources.remote.targets import SLURM_JOB, Target, listed_targets, slurm_targets
from nccl_exporter.tokens import readable_tokens

_NAME_LOOKUPS_AT_ONCE = 64


class Answers(NamedTuple):
    nodes: list[NodeEvidence]  # with all their jobs, if none answers to `wanted`
    unseen: list[UnseenNode]
    time: float
    wanted: str | None  # the job, as its nodes know it


def gather(args: argparse.Namespace) -> Answers:
    # Not asyncio.run, which at its end would wait for every name lookup that hangs.
    loop = asyncio.new_event_loop()
    loop.set_default_executor(lookups := ThreadPoolExecutor(_NAME_LOOKUPS_AT_ONCE))
    try:
        return loop.run_until_complete(_gather(args))
    finally:
        lookups.shutdown(wait=False, cancel_futures=True)
        loop.close()


async def _gather(args: argparse.Namespace) -> Answers:
    client, wanted = load_client(args.nodes_config, readable_tokens(args.token)), args.job or None
    slurm = SLURM_JOB.fullmatch(wanted or "")
    prometheus = args.prometheus and Prometheus(args.prometheus, load_client(args.prometheus_config), args.timeout)
    if prometheus:
        targets = await prometheus.targets(wanted, args.cluster, client.scheme)
    elif args.nodes is not None:
        targets = listed_targets(args.nodes, client.scheme, (slurm[1],) if slurm else ())
    elif slurm:
        slurm_id, targets = slurm_targets(slurm[1], client.scheme)
        wanted = wanted if slurm[2] else slurm_id
    else:
        raise InputError("say where the nodes are with --nodes or --prometheus, or give a Slurm job id")
    nodes, unseen = await _ask(targets, wanted, client, args.timeout)
    shows_stacks = wanted or args.save or args.format == "html"
    if shows_stacks and not args.token and _is_kept_back_in_pods(nodes) and (tokens := cluster_tokens()):
        nodes, unseen = await _ask(targets, wanted, replace(client, tokens=tuple(tokens)), args.timeout)
    if not nodes:
        error = InputError("no node answered")
        for line in findings.by_reason((each.node, each.reason) for each in unseen):
            error.add_note(line)
        if slurm and not prometheus:
            error.add_note("With no installed daemon, launch the job with `srun nccl-exporter run --daemon -- ...`.")
        raise error
    if wanted and not any(node.jobs for node in nodes):
        # To list the jobs that there are. Those that were silent would only cost the deadline again.
        silent = {each.node for each in unseen}
        nodes, _ = await _ask([each for each in targets if each.name not in silent], None, client, args.timeout)
    return Answers(nodes, unseen, round(time.time(), 2), wanted)


def _is_kept_back_in_pods(nodes: list[NodeEvidence]) -> bool:
    return any(rank.pod for node in nodes if node.is_limited for job in node.jobs for rank in job.evidence.ranks)


async def _ask(
    targets: list[Target], wanted: str | None, client: Client, timeout: float
) -> tuple[list[NodeEvidence], list[UnseenNode]]:
    columns = "Asking nodes", BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=len(targets))
        return await NodeAsker(client, timeout, lambda: bar.advance(task)).ask(targets, wanted)
