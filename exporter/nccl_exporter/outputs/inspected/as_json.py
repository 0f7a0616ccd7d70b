"""A whole job as JSON: what `analyze` would say of its bundle, and what only live ranks can show."""

from collections.abc import Sequence

import msgspec

from nccl_exporter.blame import Kind, Status
from nccl_exporter.inspection.formats import UnseenNode
from nccl_exporter.inspection.stack_tree import merged_stacks
from nccl_exporter.inspection.wait_graph import wait_graph
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs import pace_words, report
from nccl_exporter.outputs.inspected import findings
from nccl_exporter.pace import Pace
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.postmortem.bundles import Saved
from nccl_exporter.state.job_log import JobLog


def one_job(job: WholeJob) -> str:
    analysis = analyse(JobLog(), (), [Saved(job, job.title)])
    watchdog, slowest = job.watchdog, findings.slowest_rank(job)
    return _encode(
        report.as_fields(analysis, ())
        | ({"failed": None, "cause": None} if job.status is Status.UNKNOWN else {})
        | _summary(job)
        | {
            "watchdog_seconds_left": watchdog and round(watchdog.seconds_left, 1),
            "slowest_rank": slowest and slowest[0],
            "pace_reasons": list(pace_words.sentences(job.pace, job.evidence)) if job.pace else [],
            "unseen_ranks": job.unseen_ranks,
            "unseen_nodes": job.unseen_nodes,
            "stacks_withheld": findings.NEEDS_TOKEN if job.is_limited else None,
            "ranks": [
                {"rank": rank.rank, "node": rank.node, "state": rank.state, "line": rank.line or None}
                for rank in job.ranks.values()
            ],
            "waits": [
                {
                    "ranks": sorted(row.ranks),
                    "awaited_ranks": sorted(row.awaited),
                    "op": row.call.op or None,
                    "group": row.call.group if row.folded == 1 else None,
                    "seq": row.call.seq if row.folded == 1 else None,
                    "line": row.call.line or None,
                }
                for row in wait_graph(job)
            ],
            "cycle": [
                {"ranks": side.ranks, "op": side.call.op or None, "line": side.call.line or None}
                for side in job.verdict.sides
                if job.verdict.kind is Kind.CYCLE
            ],
            "threshold_seconds": job.threshold,
            "muted": job.is_muted,
            "hardware_events": findings.hardware_events(job),
            "stacks": [
                {
                    "ranks": stack.ranks,
                    "frames": list(map(str, stack.frames)),
                    "worker_frames": list(map(str, stack.worker_frames)),
                    "thread_frames": list(map(str, stack.thread_frames)),
                }
                for stack in merged_stacks(job)
            ],
        }
    )


def job_list(jobs: Sequence[WholeJob], unseen: Sequence[UnseenNode]) -> str:
    return _encode({"schema_version": report.SCHEMA_VERSION, "jobs": list(map(_summary, jobs)), "unseen_nodes": unseen})


def _summary(job: WholeJob) -> dict[str, object]:
    return {
        "training_namespace": job.key.namespace,
        "training_job": job.key.name,
        "status": job.status,
        "summary": findings.headline(job),
        "paused_for": job.verdict.excuse,
        "suspect_ranks": job.verdict.suspects,
        "suspect_nodes": job.verdict.nodes,
        "world_size": job.evidence.world_size or None,
        "last_step": job.step,
        "stalled_seconds": job.stalled_for and round(job.stalled_for, 1),
        "pace": job.pace and _pace(job.pace),
    }


def _pace(pace: Pace) -> dict[str, object]:
    return {
        "slowdown": round(float(pace.slowdown), 3),
        "cause": pace.cause,
        "ranks": pace.ranks,
        "activity": pace.place and pace.place.activity.label,
        "frame": pace.frame,
    }


def _encode(fields: dict[str, object]) -> str:
    return msgspec.json.encode(fields).decode() + "\n"
