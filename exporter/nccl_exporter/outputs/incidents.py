"""An incident as one line of JSON."""

import json
from collections import defaultdict
from datetime import UTC, datetime

from nccl_exporter.events.probe import Frame
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.incidents import Incident
from nccl_exporter.live.snapshot import RankView, StallCause
from nccl_exporter.outputs.stall_words import describe_sides, describe_suspects, describe_wait
from nccl_exporter.text import name_ranks


def incident_line(incident: Incident, node: str) -> str:
    job, stall = incident.job, incident.stall
    record = {
        "event": incident.event,
        "schema_version": 1,
        "time": _timestamp(incident.at),
        "node": node,
        "training_namespace": job.key.namespace,
        "training_job": job.key.name,
        "stalled_since": _timestamp(stall.since),
        "stalled_seconds": round(incident.seconds, 1),
        "stalled_gpu_seconds": round(incident.gpu_seconds, 1),
        "outcome": incident.outcome,
        "cause": stall.cause,
        "suspect_ranks": stall.suspects,
        "world_size": job.world_size,
        "evidence": _evidence(incident),
        "ranks": [
            {
                "rank": rank.rank,
                "state": rank.state,
                "basis": rank.basis,
                "pid": rank.pid,
                "frame": rank.frame or None,
                "last_completed": {group.name: group.completed for group in rank.groups},
            }
            for rank in job.ranks
        ],
        "stacks": _stacks(job.ranks),
    }
    return json.dumps(record, separators=(",", ":"))


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _evidence(incident: Incident) -> list[str]:
    job, stall = incident.job, incident.stall
    waits: dict[str, list[int]] = defaultdict(list)
    for rank in job.ranks:
        if rank.state is RankState.WAITING:
            waits[describe_wait(rank)].append(rank.rank)
    lines = [f"waiting in {wait}: {name_ranks(ranks)}" for wait, ranks in waits.items()]
    lines += describe_suspects(job, stall)
    if stall.cause is StallCause.MISMATCH:
        lines.append(f"{name_ranks(stall.verdict.involved)} made different calls under one sequence number")
    elif stall.cause is StallCause.CYCLE:
        lines.append(
            f"{name_ranks(stall.verdict.involved)} wait for each other: collectives were issued in different orders"
        )
    lines += describe_sides(stall)
    if len(job.ranks) < (job.world_size or 0):
        lines.append(f"this node holds {len(job.ranks)} of {job.world_size} ranks")
    return lines


def _stacks(ranks: tuple[RankView, ...]) -> list[dict[str, object]]:
    """Ranks with the same stack together, the rarest first: that is usually the one to read."""
    alike: dict[tuple[Frame, ...], list[RankView]] = defaultdict(list)
    for rank in ranks:
        if rank.frames:
            alike[rank.frames].append(rank)
    return [
        {
            "ranks": [rank.rank for rank in members],
            "frames": _lines(frames),
            "native_frames": _lines(members[0].native_frames),
        }
        for frames, members in sorted(alike.items(), key=lambda item: len(item[1]))
    ]


def _lines(frames: tuple[Frame, ...]) -> list[str]:
    return [f"{frame.function} ({frame.file}:{frame.line})" for frame in frames]
