"""Makes text that came from a job safe and short enough to show."""

from collections.abc import Collection, Iterable


def printable(text: str, limit: int = 200) -> str:
    """Replace control characters, escapes and undecodable bytes, and cut to `limit` characters."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)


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
    return f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks)}" if ranks else "a rank"
