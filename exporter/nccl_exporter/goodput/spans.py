"""Stretches of Unix time, of which no second counts twice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nccl_probe.probe_parts.account import split_by_slot


class Spans:
    def __init__(self, spans: Iterable[tuple[float, float]] = ()) -> None:
        self._spans: list[tuple[float, float]] = []
        for began, ended in sorted(spans):
            self.add(began, ended)

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return iter(self._spans)

    def add(self, began: float, ended: float) -> None:
        if ended <= began:
            return
        later = []
        while self._spans and self._spans[-1][1] >= began:
            span = self._spans.pop()
            if span[0] > ended:
                later.append(span)
            else:
                began, ended = min(began, span[0]), max(ended, span[1])
        self._spans += [(began, ended), *reversed(later)]

    def forget_before(self, time: float) -> None:
        self._spans = [(max(began, time), ended) for began, ended in self._spans if ended > time]

    @property
    def end(self) -> float:
        return self._spans[-1][1] if self._spans else 0

    def by_slot(self) -> defaultdict[int, float]:
        seconds: defaultdict[int, float] = defaultdict(float)
        for span in self._spans:
            for slot, part in split_by_slot(*span):
                seconds[slot] += part
        return seconds
