"""Keeps what was rendered from a snapshot, so that a flood of requests costs no more than one."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from nccl_exporter.live.snapshot import Snapshot

_T = TypeVar("_T")
# If rendering took longer than snapshots last, each request would pay for it again.
_KEPT_FOR_COSTS, _OLDEST = 3, 5.0


class RenderCache:
    """For one thread."""

    def __init__(self, latest: Callable[[], Snapshot], clock: Callable[[], float]) -> None:
        self._latest, self._clock = latest, clock
        self.snapshot = latest()
        self._rendered: dict[Hashable, Any] = {}
        self._kept_until = float("-inf")

    def refresh(self) -> None:
        latest = self._latest()
        if latest is not self.snapshot and self._clock() >= self._kept_until:
            self.snapshot, self._rendered = latest, {}

    def get(self, key: Hashable, render: Callable[[], _T]) -> _T:
        if key not in self._rendered:
            began = self._clock()
            self._rendered[key] = render()
            ended = self._clock()
            kept_until = max(self._kept_until, ended) + _KEPT_FOR_COSTS * (ended - began)
            self._kept_until = min(kept_until, self.snapshot.at.mono + _OLDEST)
        found: _T = self._rendered[key]
        return found
