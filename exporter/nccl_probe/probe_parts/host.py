"""Where this process's Python threads stand."""

from __future__ import annotations

import re
import sys
from types import CodeType, FrameType
from typing import Iterator

from .frames import COMMUNICATION_FILES, DISPATCHER_FILES, GET, SOCKET_WORDS, STANDARD_WAITS, Place
from .garbage import without_collecting
from .pristine import get_ident
from .trainer import Trainer, outwards
from .waits import is_input_file, loads_or_saves, runs_a_future, seems_to_await_input, waits_for_future
from .wire import Json, clean
from .words import words_at

_TRANSFERS = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_TRANSFER_ARGUMENTS = ("src", "dst", "group", "group_src", "group_dst")
_JOINING_ARGUMENTS = ("backend", "init_method", "rank", "timeout", "world_size")
_HANDS_ON = re.compile(r"broadcast|(?<!reduce_)scatter|^i?send(?:_object_list)?$")
_INPUT_NAMES = frozenset(("recv", "recv_into", "sleep"))
OWN_THREADS: set[int] = set()


def _innermost_frames() -> dict[int, FrameType]:
    # Python 3.11 can deadlock if a collection starts inside this call (CPython gh-106883).
    frames: dict[int, FrameType] = without_collecting(sys._current_frames)
    for thread in (get_ident(), *OWN_THREADS):
        frames.pop(thread, None)  # Our own frames would form a cycle that keeps the job's frames alive.
    return frames


def joining_arguments() -> Json | None:
    """Those of an `init_process_group` that is under way. nccl2 and gloo wait in it for every other rank."""
    for top in _innermost_frames().values():
        for frame in outwards(top):
            code = frame.f_code
            if code.co_name == "init_process_group" and code.co_filename.endswith(COMMUNICATION_FILES[0]):
                return {name: frame.f_locals.get(name) for name in _JOINING_ARGUMENTS}
    return None


def is_plainly_elsewhere(stack: Json) -> bool:
    """The training thread runs Python, sleeps or takes a lock, so it is not in a call that waits for the GPU."""
    return not stack["blocked"] and bool(
        stack["interpreting"]
        or set(stack["words"]).difference(SOCKET_WORDS, [GET])
        or any(frame[0].endswith(STANDARD_WAITS) for frame in stack["frames"][:1])
    )


def _places(top: FrameType | None) -> list[Place]:
    return [(frame.f_code.co_filename, frame.f_code.co_name) for frame in outwards(top)]


def _frames(top: FrameType | None) -> list[list[object]]:
    return [[clean(f.f_code.co_filename), clean(f.f_code.co_name), f.f_lineno or 0] for f in outwards(top)]


def _awaited_thread(top: FrameType, tops: dict[int, FrameType]) -> FrameType | None:
    """The thread that `top` joins, or that runs the future which it waits for. It reads no variable of the job's."""
    places = _places(top)
    for frame, (file, function) in zip(outwards(top), places[:2]):
        if function == "join" and file.endswith(STANDARD_WAITS[0]):
            return tops.get(getattr(frame.f_locals.get("self"), "ident", 0))
    if not waits_for_future(places):
        return None
    workers = [other for other in tops.values() if other is not top and runs_a_future(_places(other))]
    if len(workers) > 1:
        future = next(_owners(top, "/concurrent/futures/_base.py"), None)
        workers = [
            worker
            for worker in workers
            if future and any(getattr(item, "future", None) is future for item in _owners(worker, "/futures/thread.py"))
        ]
    return workers[0] if len(workers) == 1 else None


def _owners(top: FrameType, file: str) -> Iterator[object]:
    return (frame.f_locals.get("self") for frame in outwards(top) if frame.f_code.co_filename.endswith(file))


class Host:
    def __init__(self, main_thread: int) -> None:
        self._trainer = Trainer(main_thread)
        self._words: dict[tuple[CodeType, int], list[str]] = {}
        self._position: object = None
        self._moved = 0.0

    def _words_at(self, frame: FrameType) -> list[str]:
        key = (frame.f_code, frame.f_lasti)
        words = self._words.get(key)
        if words is None:
            if len(self._words) > 256:
                self._words.clear()
            words = self._words[key] = words_at(*key)
        return words

    def training_frame(self) -> FrameType | None:
        return _innermost_frames().get(self._trainer.thread)

    def is_communicating(self, frame: FrameType) -> bool:
        while frame.f_back and frame.f_code.co_filename.endswith(DISPATCHER_FILES):
            frame = frame.f_back
        code = frame.f_code
        if code.co_filename.endswith(COMMUNICATION_FILES):
            return True
        return (
            ("wait" in code.co_names or "wait_tensor" in code.co_names)
            and not code.co_filename.endswith(STANDARD_WAITS)
            and not is_input_file(code.co_filename)
            and any(word.startswith("wait") for word in self._words_at(frame))
        )

    def held_up(self, in_flight: bool) -> bool:
        """Whether the training thread is in communication now. DDP waits inside the backward pass."""
        frame = self.training_frame()
        return frame is not None and (
            self.is_communicating(frame) or (in_flight and "torch/autograd/" in frame.f_code.co_filename)
        )

    def feeds(self) -> bool:
        return self.feeds_at(self.training_frame())

    def feeds_at(self, top: FrameType | None) -> bool:
        """Whether that thread awaits input, in code that also hands something on to other ranks."""
        if top is None or top.f_code.co_filename.endswith(COMMUNICATION_FILES):
            return False
        file = top.f_code.co_filename
        may_tell = not _INPUT_NAMES.isdisjoint(top.f_code.co_names)
        if not (may_tell or file.endswith(STANDARD_WAITS) or is_input_file(file)):
            return False
        places = _places(top)
        if not seems_to_await_input(places, self._words_at(top) if may_tell else ()) or loads_or_saves(places):
            return False
        callers = (frame.f_code for frame in outwards(top) if not is_input_file(frame.f_code.co_filename))
        return any(_HANDS_ON.search(name) for code in callers for name in code.co_names)

    def describe(self, now: float) -> tuple[Json, list[Json]]:
        """The training thread's stack, and the arguments of each send or receive that blocks a thread."""
        tops = _innermost_frames()
        blocked = [frame for frame in tops.values() if self.is_communicating(frame)]
        self._trainer.choose(tops)
        frame = tops.get(self._trainer.thread)
        words = self._words_at(frame) if frame else []
        position = frame and (id(frame.f_code), frame.f_lasti)
        if self._position not in (None, position):
            self._moved = now
        self._position = position
        stack = {
            "frames": _frames(frame),
            "thread_frames": _frames(frame and _awaited_thread(frame, tops)),
            "thread": self._trainer.native_id(),
            "words": words,
            "blocked": bool(blocked),
            "interpreting": words == ["loop"] or now - self._moved < 3,
        }
        return stack, list(filter(None, map(self.transfer_at, blocked)))

    @staticmethod
    def transfer_at(top: FrameType) -> Json | None:
        """The arguments of the send or receive that the thread is in."""
        if top.f_code.co_name not in _TRANSFERS or not top.f_code.co_filename.endswith(COMMUNICATION_FILES[0]):
            return None
        return dict({name: top.f_locals.get(name) for name in _TRANSFER_ARGUMENTS}, op=_TRANSFERS[top.f_code.co_name])

    def note_progress(self) -> None:
        self._position, self._moved = None, 0.0
        if self._trainer.wants_a_look():
            self._trainer.note(_innermost_frames())
