"""Which pods are known to hold no rank, so that a timeout in their output can only be a quotation."""

from nccl_exporter.events.schedulers import Pod, PodsScanned

# A rank that times out has lived for longer than lies between two scans.
_SCAN_HOLDS = 15.0
_TRAINING_REMEMBERED = 3600.0


class PodWatch:
    def __init__(self) -> None:
        self._scan = PodsScanned(frozenset(), frozenset())
        self._scanned_at = float("-inf")
        self._trained_at: dict[str, float] = {}

    def note(self, scan: PodsScanned, now: float) -> None:
        self._scan, self._scanned_at = scan, now
        recent = {uid: at for uid, at in self._trained_at.items() if now - at < _TRAINING_REMEMBERED}
        self._trained_at = recent | dict.fromkeys(scan.may_train, now)

    def has_no_rank(self, pod: Pod, now: float) -> bool:
        # A daemon that sees two pods sees them all, also one that came and went between two scans.
        is_in_sight = pod.uid in self._scan.in_sight or len(self._scan.in_sight) > 1
        is_watched = is_in_sight and not pod.is_sandboxed and now - self._scanned_at < _SCAN_HOLDS
        return is_watched and pod.uid not in self._trained_at
