"""The share of its recent time that a rank has spent communicating or feeding. The slowest rank waits least."""

from nccl_exporter.events.probe import ProbeRecord

_HALF_WINDOW = 60.0
_SHORTEST = 5.0
_PAUSE, _STEADY = 10.0, 8.0
_REMEMBERED = 135.0  # the rules' window, and a scrape


class CommunicationWindow:
    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []  # two at most: a time, and the probe's running total

    def share(self, record: ProbeRecord) -> float | None:
        now, total = record.written, record.communication_seconds + record.feeding_seconds
        if not self._marks or now - self._marks[-1][0] >= _HALF_WINDOW:
            self._marks = [*self._marks[-1:], (now, total)]
        then, earlier = self._marks[0]
        return round(min(max((total - earlier) / (now - then), 0), 1), 3) if now - then >= _SHORTEST else None


class Interruptions:
    """A pause after steady progress, such as a checkpoint, skews the shares. A straggler is late in every step."""

    def __init__(self) -> None:
        self._progress: float | None = None
        self._steady_since = 0.0
        self._interrupted_at = float("-inf")

    def is_recent(self, progress: float | None, now: float) -> bool:
        if progress is not None and (self._progress is None or progress - self._progress > _PAUSE):
            self._steady_since = progress
        self._progress = progress
        if progress is not None and now - progress > _PAUSE and progress - self._steady_since >= _STEADY:
            self._interrupted_at = now
        return now - self._interrupted_at < _REMEMBERED
