"""Turns what a probe says of its rank's pace into evidence."""

from collections import Counter
from functools import lru_cache

import msgspec

from nccl_exporter.events.base import Instant
from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.events.pace import Activity, GpuFigures, ProbePace, RankPace, Spot, activity_named
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.ranks import StackRequest
from nccl_exporter.pace.trend import share_of
from nccl_exporter.parsers.frames import describe_frame, user_frame
from nccl_exporter.state.rank import Rank

_READ_EVERY = 9.5
_NONE = msgspec.Raw(b"null")
_DECODER = msgspec.json.Decoder(ProbePace | None)
# A rank that waits for data this much has its workers looked at, a few times and then seldom.
_WAITS_FOR_DATA, _WORKER_LOOKS = 0.08, 5
_FIRST_WORKER_LOOKS_EVERY, _WORKER_LOOK_EVERY = 8.0, 300.0


class PaceWatch:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.pace: RankPace | None = None
        self._read_at = self._workers_seen_at = float("-inf")
        self._raw = _NONE
        self._data_share = 0.0  # when the present round of looks at its workers began
        self._looks = 0

    def update(self, gpu: GpuReading | None, now: Instant) -> RankPace | None:
        record = self._rank.record
        raw = record.pace if record else _NONE
        is_due = self.pace is None or raw == _NONE or now.mono - self._read_at >= _READ_EVERY
        if is_due and raw != self._raw:
            self._raw, self._read_at = raw, now.mono
            lines = Counter(self._rank.worker_lines)
            worker_line = max(lines, key=lines.__getitem__, default="")
            self.pace = read_pace(raw, now.wall - now.mono, _figures(gpu) if gpu else None, worker_line)
            self._follow_data_share()
        return self.pace

    def _follow_data_share(self) -> None:
        """The workers may be somewhere else once the wait has clearly grown."""
        share = share_of(self.pace.recent, [Activity.DATA]) if self.pace and self.pace.recent else 0
        if share < _WAITS_FOR_DATA:
            self._data_share = 0
            self._rank.worker_lines.clear()
        elif share > 2 * self._data_share:
            self._data_share, self._looks = share, 0

    def worker_request(self, now: float) -> StackRequest | None:
        rank = self._rank
        if rank.loader_at > self._workers_seen_at:
            self._workers_seen_at, self._looks = rank.loader_at, self._looks + 1
        gap = _FIRST_WORKER_LOOKS_EVERY if self._looks < _WORKER_LOOKS else _WORKER_LOOK_EVERY
        if not self._data_share or rank.process.pid is None or rank.ended or now - rank.loader_at < gap:
            return None
        return StackRequest(rank.process.key, rank.process.pid, stalled=False, of_workers=True)


def read_pace(
    raw: msgspec.Raw, wall_ahead: float, gpu: GpuFigures | None = None, worker_line: str = ""
) -> RankPace | None:
    """A pace that cannot be read costs the rank nothing else."""
    try:
        told = _DECODER.decode(raw)
        if told is None:
            return None
        return told.with_spots(
            lambda spot: _spot(spot[0], tuple(map(told.frames.__getitem__, spot[1]))),
            at_best_until=max(round(told.at_best_until + wall_ahead, 1), 0),
            history=tuple((max(round(at + wall_ahead), 0), seconds) for at, seconds in told.history),
            gpu=gpu,
            worker_line=worker_line,
        )
    except (msgspec.DecodeError, IndexError, UnicodeDecodeError, RecursionError):
        return None


@lru_cache(maxsize=512)
def _spot(activity: str, frames: tuple[Frame, ...]) -> Spot:
    return Spot(activity_named(activity), user_frame(frames), tuple(map(describe_frame, reversed(frames))))


def _figures(gpu: GpuReading) -> GpuFigures:
    hertz = gpu.clock_hertz.get("sm")
    return GpuFigures(
        megahertz=None if hertz is None else round(hertz / 1e6),
        celsius=gpu.temperature_celsius,
        throttled=tuple(reason for reason, is_on in gpu.throttled.items() if is_on),
        pcie_width=gpu.pcie_width,
        nvlinks_up=gpu.nvlinks_up,
    )
