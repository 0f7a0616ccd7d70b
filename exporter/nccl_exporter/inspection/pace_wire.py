"""The pace of a job's ranks on one node, as it is sent. The ranks share a table of spots, and one history."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.pace import Measured, RankPace, Spot, activity_named
from nccl_exporter.events.probe import Count, RankNumber, Text


class _Sent(Struct, frozen=True):
    lines: tuple[Text, ...]
    # An activity, a line and a stack, as places in `lines`.
    spots: tuple[tuple[Text, Count, Annotated[tuple[Count, ...], Meta(max_length=32)]], ...]
    ranks: tuple[tuple[RankNumber, Measured[Count]], ...]


def paces_as_sent(ranks: Iterable[RankEvidence]) -> _Sent | None:
    lines: dict[str, int] = {}
    spots: dict[Spot, int] = {}
    sent: list[tuple[int, Measured[int]]] = []
    for rank in ranks:
        if rank.pace:
            history = () if sent else rank.pace.history
            sent.append((rank.rank, rank.pace.with_spots(lambda s: spots.setdefault(s, len(spots)), history=history)))

    def place(line: str) -> int:
        return lines.setdefault(line, len(lines))

    table = tuple((spot.activity.value, place(spot.line), tuple(map(place, spot.stack))) for spot in spots)
    return _Sent(tuple(lines), table, tuple(sent)) if sent else None


def paces_from(fields: Any) -> dict[int, RankPace]:
    """Raises IndexError or msgspec's errors."""
    if fields is None:
        return {}
    sent = msgspec.convert(fields, _Sent)
    line = sent.lines.__getitem__
    spots = [Spot(activity_named(name), line(at), tuple(map(line, stack))) for name, at, stack in sent.spots]
    return {rank: pace.with_spots(spots.__getitem__) for rank, pace in sent.ranks}
