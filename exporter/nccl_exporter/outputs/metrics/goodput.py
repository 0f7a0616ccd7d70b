"""The samples from which the rules account for a job's GPU time."""

from collections.abc import Iterator

from nccl_exporter.goodput.table import slot_label
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.base import Sample


def samples(job: JobView, node: str) -> Iterator[Sample]:
    claims, here = job.claims, (*job.key, node)
    for (slot, claim), seconds in sorted(claims.seconds.items()):
        yield m.CLAIMED_SECONDS, (*here, slot_label(slot), claim.value), seconds
    for (slot, happening), count in sorted(claims.happenings.items()):
        yield m.CLAIMED_EVENTS, (*here, slot_label(slot), happening.value), count
    yield m.CLAIMED_RANKS, here, claims.ranks or None
    if steps := claims.steps:
        yield m.RESUMED_STEP, here, steps.resumed
        yield m.REACHED_STEP, here, steps.reached
        yield m.TRAINING_PER_STEP, here, steps.seconds_each
        yield m.STEPS_BEGAN, here, steps.began
        yield m.STEPS_MOVED, here, steps.moved_at
        yield m.STEPS_FINISHED, here, steps.has_finished or None
