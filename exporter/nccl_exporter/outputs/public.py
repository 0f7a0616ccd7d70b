"""The node as it is shown with no credential: with no more of its jobs' code than `/metrics` shows."""

from msgspec.structs import replace

from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.positions import Wait
from nccl_exporter.live.snapshot import JobView, Snapshot
from nccl_exporter.outputs.metrics import stalls


def without_code(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, jobs=tuple(_job(job, snapshot.node) for job in snapshot.jobs))


def _job(job: JobView, node: str) -> JobView:
    shown = {label for _, labels, value in stalls.samples(job, node) if value is not None for label in labels}
    return replace(job, evidence=replace(job.evidence, ranks=tuple(_rank(rank, shown) for rank in job.ranks)))


def _rank(rank: RankEvidence, shown: set[str]) -> RankEvidence:
    return replace(
        rank,
        line=rank.line if rank.line in shown else "",
        waits=tuple(_wait(wait, shown) for wait in rank.waits),
        pace=None,
        frames=(),
        worker_frames=(),
        thread_frames=(),
        native_frames=(),
    )


def _wait(wait: Wait, shown: set[str]) -> Wait:
    if wait.shape not in shown:
        wait = replace(wait, elements=None, dtype=None)
    return replace(
        wait,
        line=wait.line if wait.line in shown else "",
        group_title=wait.group_title if wait.group_title in shown else "",
    )
