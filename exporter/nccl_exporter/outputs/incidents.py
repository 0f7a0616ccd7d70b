"""An incident as one line of JSON."""

import json
from collections import defaultdict
from datetime import UTC, datetime

from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.incidents import Incident
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.outputs import words
from nccl_exporter.outputs.summary import describe_suspects, describe_wait
from nccl_exporter.text import name_ranks, printable


def incident_line(incident: Incident, node: str) -> str:
    job = incident.job
    record = {
        "event": incident.event,
        "schema_version": 1,
        "time": _timestamp(incident.at),
        "node": node,
        "training_namespace": job.key.namespace,
        "training_job": job.key.name,
        "stalled_since": _timestamp(job.stalled_since),
        "stalled_seconds": round(incident.seconds, 1),
        "stalled_gpu_seconds": round(incident.gpu_seconds, 1),
        "outcome": incident.outcome,
        "cause": job.verdict.stall_cause,
        "suspect_ranks": job.verdict.suspects,
        "world_size": job.evidence.world_size or None,
        "evidence": _evidence(job),
        "ranks": [
            {
                "rank": rank.rank,
                "state": rank.state,
                "basis": rank.basis,
                "pid": rank.pid,
                "frame": rank.line or None,
                "last_completed": {group.name: group.completed for group in rank.groups},
            }
            for rank in job.ranks
        ],
        "stacks": _stacks(job.ranks),
    }
    return json.dumps(record, separators=(",", ":"))


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _evidence(job: JobView) -> list[str]:
    verdict = job.verdict
    waits: dict[str, list[int]] = defaultdict(list)
    for rank in job.ranks:
        if rank.state is RankState.WAITING:
            waits[describe_wait(rank)].append(rank.rank)
    lines = [f"waiting in {wait}: {name_ranks(ranks)}" for wait, ranks in waits.items()]
    lines += describe_suspects(job)
    if verdict.sides:
        lines.append(words.describe_dispute(verdict))
    lines += (printable(words.describe_side(side), 600) for side in verdict.sides)
    if job.evidence.unseen:
        lines.append(f"this node holds {len(job.ranks)} of {job.evidence.world_size} ranks")
    return lines


def _stacks(ranks: tuple[RankEvidence, ...]) -> list[dict[str, object]]:
    """Ranks with the same stack together, the rarest first: that is usually the one to read."""
    alike: dict[tuple[Frame, ...], list[RankEvidence]] = defaultdict(list)
    for rank in ranks:
        if rank.frames:
            alike[rank.frames].append(rank)
    return [
        {
            "ranks": [rank.rank for rank in members],
            "frames": list(map(str, frames)),
            "native_frames": list(map(str, members[0].native_frames)),
        }
        for frames, members in sorted(alike.items(), key=lambda item: len(item[1]))
    ]
