"""Puts the nodes on one clock, since a wrong one would make a victim's exit look like the first."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence
from nccl_exporter.events.pace import RankPace
from nccl_exporter.inspection.formats import NodeEvidence

_TOLERANCE = 0.5


class Timed(NamedTuple):
    """An answer, and when it was asked for and received, by one clock for all nodes."""

    answer: NodeEvidence
    asked: float
    received: float

    @property
    def offset(self) -> float:
        return self.answer.time + self.answer.age - (self.asked + self.received) / 2


def on_one_clock(answers: Sequence[Timed]) -> list[NodeEvidence]:
    """A node's times move only if a slow answer cannot explain how far its clock is from the others'."""
    usual = median(each.offset for each in answers) if answers else 0
    return [
        _shifted(each.answer, round(usual - each.offset, 2))
        if abs(each.offset - usual) > _TOLERANCE + (each.received - each.asked) / 2
        else each.answer
        for each in answers
    ]


def _shifted(node: NodeEvidence, by: float) -> NodeEvidence:
    jobs = tuple(replace(job, evidence=shifted_evidence(job.evidence, by)) for job in node.jobs)
    return replace(node, time=max(node.time + by, 0), jobs=jobs)


def _shifted_pace(pace: RankPace, at: Callable[[float], float]) -> RankPace:
    history = tuple((at(time), seconds) for time, seconds in pace.history)
    return replace(pace, at_best_until=at(pace.at_best_until), history=history)


def shifted_evidence(known: JobEvidence, by: float) -> JobEvidence:
    def at(time: float) -> float:
        return max(time + by, 0)

    return replace(
        known,
        ranks=tuple(
            replace(
                rank,
                started=at(rank.started),
                rejoined=rank.rejoined and at(rank.rejoined),
                first_progress=rank.first_progress and at(rank.first_progress),
                last_progress=rank.last_progress and at(rank.last_progress),
                quiet_since=rank.quiet_since and at(rank.quiet_since),
                pace=rank.pace and _shifted_pace(rank.pace, at),
                exit=rank.exit and replace(rank.exit, at=at(rank.exit.at)),
            )
            for rank in known.ranks
        ),
        breakdowns={
            node: tuple(replace(each, at=at(each.at)) for each in found) for node, found in known.breakdowns.items()
        },
        watched_since={node: at(since) for node, since in known.watched_since.items()},
        stepped_at={node: at(time) for node, time in known.stepped_at.items()},
        failures=tuple(
            replace(each, at=each.at and at(each.at), timed_out_at=each.timed_out_at and at(each.timed_out_at))
            for each in known.failures
        ),
    )
