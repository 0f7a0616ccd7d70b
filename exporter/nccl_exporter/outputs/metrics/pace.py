"""The samples of a job's pace, as far as this node can tell it."""

from collections.abc import Iterator

from nccl_exporter.events.pace import ACTIVITY_LABELS, Activity
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.outputs import pace_words
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.base import Sample
from nccl_exporter.pace.trend import ASIDES
from nccl_exporter.text import printable


def samples(job: JobView, node: str) -> Iterator[Sample]:
    pace, here = job.pace, (*job.key, node)
    for rank in job.ranks:
        labels = (*job.key, str(rank.rank))
        for activity in ACTIVITY_LABELS:
            yield m.RANK_ACTIVITY, (*labels, activity), rank.activity_seconds.get(activity)
        if rank.pace and rank.pace.stage is not None:
            yield m.RANK_STAGE, (*labels, str(rank.pace.stage)), 1
    paces = [rank.pace for rank in job.ranks if rank.pace and not rank.exit]
    yield m.JOB_STEPS, here, max((each.steps for each in paces if each.steps), default=None)
    if latest := [each.history[-1][1] for each in paces if each.history and bool(each.steps) == pace.sees_steps]:
        yield m.JOB_STEP_SECONDS, (*here, "step" if pace.sees_steps else "collective"), max(latest)
    yield m.JOB_SLOWDOWN, here, pace.lasting_slowdown and round(pace.lasting_slowdown, 3)
    if pace.is_slow and not pace.doubt:
        yield m.JOB_SLOW, (*here, pace.cause, printable(pace_words.reason(pace, job.evidence), 300)), 1
    late = set(pace.ranks or pace.grown) - set(pace.spared) if pace.place else set()
    if place := pace.place:
        where = place.activity.label, pace.frame or "", pace_words.doing(place, is_one=True)
        for number in late:
            yield m.RANK_LATE, (*job.key, str(number), *where), place.activity not in ASIDES
    for number in pace.spared:
        yield m.RANK_LATE, (*job.key, str(number), Activity.DATA.label, "", ""), 0
    for number in set(pace.syncing).difference(late, pace.spared):
        yield m.RANK_LATE, (*job.key, str(number), Activity.CALL.label, "", ""), 0
