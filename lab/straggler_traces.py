"""Turns a trace of ByteDance's StragglerAnalysis into the evidence that probes with timing would have given."""

from collections import defaultdict
from statistics import fmean

from nccl_exporter.blame import JobEvidence, RankEvidence
from nccl_exporter.events.pace import Measured, Period

# The cause and the slowdown that the traces' authors give, and the ranks where they name any.
LABELS = {"AR": ("rank", 1.97, (0,)), "SE": ("turns", 1.54, ()), "ST": ("stage", 1.18, None)}
_OWN_WORK = ("forward-compute", "backward-compute", "optimizer", "gc")


def evidence_of(rows):
    """A row is one operation, with its `rank`, `stage`, `step`, `optype`, `start_ts` and `duration`."""
    own, stages, starts, ends = defaultdict(lambda: defaultdict(float)), {}, defaultdict(list), defaultdict(list)
    for row in rows:
        stages[row["rank"]] = row["stage"]
        starts[row["step"]].append(row["start_ts"])
        ends[row["step"]].append(row["start_ts"] + row["duration"])
        if row["optype"] in _OWN_WORK:
            own[row["rank"]][row["step"]] += row["duration"]
    lengths = {step: max(ends[step]) - min(starts[step]) for step in starts}
    step = fmean(lengths.values())

    def pace(rank):
        waits = tuple((number, length - own[rank][number]) for number, length in sorted(lengths.items()))
        recent = Period(
            seconds=max(sum(lengths.values()), 60),
            step=step,
            quick_step=step,
            gpu_waits=waits[-24:],
            gpu_wait=fmean(wait for _, wait in waits),
        )
        return Measured(steps=len(lengths), on_gpu=True, timed=True, sends=True, stage=stages[rank], recent=recent)

    return JobEvidence(ranks=tuple(RankEvidence(rank=rank, pace=pace(rank)) for rank in stages), world_size=len(stages))
