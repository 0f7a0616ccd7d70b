"""Makes text that came from a job safe and short enough to show."""

from collections.abc import Collection, Iterable
from time import gmtime, strftime

SPANS_SHOWN = 6
_YEAR_10000 = 253_402_300_800


def printable(text: str, limit: int = 200) -> str:
    """Replace control characters, escapes and undecodable bytes, and cut to `limit` characters."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)


def utc(time: float) -> str:
    return strftime("%Y-%m-%d %H:%M:%S", gmtime(min(max(time, 0), _YEAR_10000 - 1)))


def rank_ranges(ranks: Iterable[int]) -> str:
    """Fold ranks into ranges: 0, 1, 2, 5 becomes `0-2,5`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def name_ranks(ranks: Collection[int]) -> str:
    """As in `ranks 0-2,5`. Of many, it gives the first few and the count."""
    spans = rank_ranges(ranks).split(",")
    if len(spans) > SPANS_SHOWN:
        spans[SPANS_SHOWN:] = ["..."]
    count = f" ({len(ranks):,} in all)" if len(spans) > SPANS_SHOWN or len(ranks) > 2 * SPANS_SHOWN else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {','.join(spans)}{count}" if ranks else "a rank"
