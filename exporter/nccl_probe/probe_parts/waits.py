"""What a thread that stands still is waiting for, and how long it has waited there before. The daemon uses it too."""

from __future__ import annotations

from itertools import takewhile
from typing import Collection, Sequence, Tuple

from .frames import POLLING, Place, is_own, is_standard, package_of

Line = Tuple[str, int]  # a file, and a line in it

FED_OPS = ("broadcast", "scatter", "recv")
_FUTURES, _EXECUTOR = "/concurrent/futures/_base.py", "/concurrent/futures/thread.py"
_STANDARD_INPUTS = (
    "/queue.py",
    "/multiprocessing/connection.py",
    "/multiprocessing/pool.py",
    "/multiprocessing/process.py",
    "/multiprocessing/queues.py",
    _FUTURES,
    "/asyncio/runners.py",
    "/asyncio/base_events.py",
    "/selectors.py",
    "/socket.py",
    "/ssl.py",
    "/subprocess.py",
)
_MESSAGING_PACKAGES = ("grpc", "ray", "uvloop", "zmq")
_RECEIVING_WORDS = ("recv", "recv_into")
_LOADING_FILES = ("torch/utils/data/", "torch/distributed/checkpoint/", "torch/serialization.py")
_LOADING_NAMES = ("checkpoint", "ckpt", "dataloader")
_SHORTEST, _LONGEST_GAP, _MOST_KEPT = 3.0, 20.0, 64


def is_input_file(file: str) -> bool:
    # Ray's compiled frames carry the paths of their sources.
    is_of_messaging = package_of(file) in _MESSAGING_PACKAGES or file.endswith("_raylet.pyx")
    return is_of_messaging or (file.endswith(_STANDARD_INPUTS) and is_standard(file))


def is_in_input_code(places: Sequence[Place]) -> bool:
    """By the innermost frames: it waits for a queue, future, socket, pipe, child process or event loop."""
    files = [file for file, _ in places]
    standard = list(takewhile(is_standard, files))
    return any(map(is_input_file, files[: len(standard) + 1]))


def loads_or_saves(places: Sequence[Place]) -> bool:
    """Whether it is in a DataLoader or in checkpoint code. A folder's name says nothing: code is kept anywhere."""
    for file, function in places:
        names = f"{file.rpartition('/')[2]} {function}".lower()
        if any(part in file for part in _LOADING_FILES) or any(name in names for name in _LOADING_NAMES):
            return True
    return False


def seems_to_await_input(places: Sequence[Place], words: Collection[str]) -> bool:
    return POLLING in words or any(word in words for word in _RECEIVING_WORDS) or is_in_input_code(places)


def waits_for_future(places: Sequence[Place]) -> bool:
    return any(file.endswith(_FUTURES) for file, _ in places[:3])


def runs_a_future(places: Sequence[Place]) -> bool:
    return any(file.endswith(_EXECUTOR) and function == "run" for file, function in places)


def line_of_wait(lines: Sequence[Line]) -> tuple[Line | None, Line | None]:
    """The job's own line is not enough: under a framework it is the same for the whole of training."""
    return (
        next((line for line in lines if not is_standard(line[0])), None),
        next((line for line in lines if is_own(line[0])), None),
    )


class PastWaits:
    """The time that a rank has spent at each line in this pause, and the longest in any pause that ended."""

    def __init__(self) -> None:
        self._longest: dict[object, float] = {}
        self._spent: dict[object, float] = {}
        self._looked_at = 0.0

    def look(self, lines: Sequence[Line], paused_at: float, now: float) -> tuple[float, float]:
        """Returns those two for the line that it is at."""
        line = line_of_wait(lines)
        spent = self._spent.get(line, 0) + min(now - max(self._looked_at, paused_at), _LONGEST_GAP)
        self._looked_at = now
        self._spent[line] = spent
        if len(self._spent) > 2 * _MOST_KEPT:
            self._spent = _longest_of(self._spent)
        return spent, self._longest.get(line, 0)

    def end_pause(self) -> None:
        for line, spent in self._spent.items():
            if spent >= _SHORTEST:
                self._longest[line] = max(spent, self._longest.get(line, 0))
        if self._spent:
            self._longest, self._spent = _longest_of(self._longest), {}


def _longest_of(seconds: dict[object, float]) -> dict[object, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1])[:_MOST_KEPT])
