"""One node's claims for one job: what its probes have booked, and what the daemon has seen around that."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from nccl_exporter.events.probe import Account
from nccl_exporter.goodput.phases import CAUSES, Claim, Happening
from nccl_exporter.goodput.spans import Spans
from nccl_probe.probe_parts.wire import SLOT_SECONDS, SLOTS_KEPT

BOOKED_CAUSES = (Claim.CHECKPOINTING, Claim.WAITING, Claim.PAUSED)


class Booked(NamedTuple):
    """By the probes of one attempt, between two Unix times."""

    since: float
    until: float
    slots: Mapping[int, Mapping[str, float]]


class Steps(NamedTuple):
    """Of one attempt, by its log. The first three are 0 where the log's numbers start again and again."""

    resumed: float
    reached: float
    seconds_each: float  # of training
    began: float = 0
    moved_at: float = 0
    has_finished: bool = False


class Claims(NamedTuple):
    seconds: Mapping[tuple[int, Claim], int] = {}  # by slot
    happenings: Mapping[tuple[int, Happening], int] = {}
    ranks: int = 0
    steps: Steps | None = None


def slot_of(time: float) -> int:
    return int(time // SLOT_SECONDS)


def recent_slots(now: float) -> range:
    return range(slot_of(now) - SLOTS_KEPT + 1, slot_of(now) + 1)


def slot_label(slot: int) -> str:
    """The minute of the hour at which it begins, so that a job never has more than 20."""
    return str(slot * SLOT_SECONDS % 3600 // 60)


def leading(accounts: Collection[Account]) -> Collection[Account]:
    """Where some ranks take steps, one that only serves them may idle without holding the job up."""
    return [account for account in accounts if account.has_steps] or accounts


def merge_slots(accounts: Collection[Account]) -> dict[int, dict[str, float]]:
    """The ranks of one attempt live through the same seconds, so the largest figure stands for all."""
    merged: dict[int, dict[str, float]] = {}
    for slot in {slot for account in accounts for slot in account.slots}:
        booked = merged[slot] = {name: _largest(leading(accounts), slot, name) for name in (Claim.SEEN, Claim.LOST)}
        booked |= {cause: min(_largest(accounts, slot, cause), booked[Claim.LOST]) for cause in BOOKED_CAUSES}
        booked[Happening.SAVE] = min(_largest(accounts, slot, Happening.SAVE), SLOT_SECONDS)
    return merged


def _largest(accounts: Iterable[Account], slot: int, name: str) -> float:
    return max(account.slots.get(slot, {}).get(name, 0) for account in accounts)


def claimed_seconds(
    spans: Mapping[Claim, Spans], attempts: Sequence[Booked], slots: Iterable[int]
) -> dict[tuple[int, Claim], int]:
    """In `spans`, SEEN is the training that no probe has booked."""
    seconds = defaultdict(lambda: Spans().by_slot(), {claim: each.by_slot() for claim, each in spans.items()})
    covered = Spans((attempt.since, attempt.until) for attempt in attempts)
    lost = Spans(chain(covered, *(spans.get(cause, ()) for cause in CAUSES)))
    seconds[Claim.LOST] = lost.by_slot()
    seconds[Claim.SEEN] = Spans(chain(lost, spans.get(Claim.SEEN, ()))).by_slot()
    # Where probes have booked the time, their figures replace the daemon's.
    for slot, part in covered.by_slot().items():
        seconds[Claim.LOST][slot] -= part
        seconds[Claim.SEEN][slot] -= part
    claimed: dict[tuple[int, Claim], int] = {}
    for slot in slots:
        for claim in (Claim.SEEN, Claim.LOST, *BOOKED_CAUSES):
            seconds[claim][slot] += sum(attempt.slots.get(slot, {}).get(claim, 0) for attempt in attempts)
        present = seconds[Claim.PRESENT][slot]
        figures = {claim: round(min(by_slot[slot], present)) for claim, by_slot in seconds.items()}
        claimed |= {(slot, claim): figure for claim, figure in _without_implied(figures).items()}
    return claimed


def _without_implied(figures: Mapping[Claim, int]) -> dict[Claim, int]:
    """The rules take an outer claim to be at least as large as the inner ones, so a healthy slot is one series."""
    kept = {claim: figure for claim, figure in figures.items() if figure > 0}
    inner = max(figures.get(cause, 0) for cause in CAUSES)
    for claim in (Claim.LOST, Claim.SEEN, Claim.PRESENT):
        if figures[claim] <= inner:
            kept.pop(claim, None)
        inner = max(inner, figures[claim])
    return kept
