"""The share of its recent time that a rank has spent in communication. The slowest rank of a job waits least."""

from nccl_exporter.events.probe import ProbeRecord

_HALF_WINDOW = 60.0
_SHORTEST = 5.0


class CommunicationWindow:
    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []  # two at most: a time, and the probe's running total

    def share(self, record: ProbeRecord) -> float | None:
        now, total = record.written, record.communication_seconds
        if not self._marks or now - self._marks[-1][0] >= _HALF_WINDOW:
            self._marks = [*self._marks[-1:], (now, total)]
        then, earlier = self._marks[0]
        return round(min(max((total - earlier) / (now - then), 0), 1), 3) if now - then >= _SHORTEST else None
