"""Where this process's Python threads stand."""

from __future__ import annotations

import dis
import gc
import sys
from types import CodeType, FrameType

from .frames import COMMUNICATION_FILES, DISPATCHER_FILES, SOCKET_WORDS, STANDARD_WAITS, TELLING_WORDS
from .pristine import get_ident
from .trainer import Trainer, outwards
from .wire import Json, clean

_TRANSFERS = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_TRANSFER_ARGUMENTS = ("src", "dst", "group", "group_src", "group_dst")
_JOINING_ARGUMENTS = ("backend", "init_method", "rank", "timeout", "world_size")


def _innermost_frames() -> dict[int, FrameType]:
    # Python 3.11 can deadlock if a collection starts inside this call (CPython gh-106883).
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pause:
            gc.enable()
    del frames[get_ident()]  # Our own frame would form a cycle that keeps the job's frames alive.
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
        or set(stack["words"]).difference(SOCKET_WORDS)
        or any(frame[0].endswith(STANDARD_WAITS) for frame in stack["frames"][:1])
    )


class Host:
    def __init__(self, main_thread: int) -> None:
        self._trainer = Trainer(main_thread)
        self._words: dict[tuple[CodeType, int], list[str]] = {}
        self._position: object = None
        self._moved = 0.0

    def _words_at(self, frame: FrameType) -> list[str]:
        """Which of the telling words the current line has used so far. A C call has no frame of its own."""
        key = (frame.f_code, frame.f_lasti)
        if key not in self._words:
            line_starts = dict(dis.findlinestarts(key[0]))
            words: list[str] = []
            name = ""
            for instruction in dis.get_instructions(key[0]):
                if instruction.offset > key[1]:
                    break
                if instruction.offset in line_starts:
                    words = []
                name = instruction.opname
                if name.startswith("LOAD_") and name != "LOAD_CONST" and instruction.argval in TELLING_WORDS:
                    words.append(instruction.argval)
            if name in ("BEFORE_WITH", "SETUP_WITH"):
                words = ["with"]
            elif name.startswith("JUMP"):
                words = ["loop"]
            if len(self._words) > 256:
                self._words.clear()
            self._words[key] = sorted(set(words))
        return self._words[key]

    def _communicating(self, frame: FrameType) -> bool:
        while frame.f_back and frame.f_code.co_filename.endswith(DISPATCHER_FILES):
            frame = frame.f_back
        code = frame.f_code
        if code.co_filename.endswith(COMMUNICATION_FILES):
            return True
        return (
            ("wait" in code.co_names or "wait_tensor" in code.co_names)
            and not code.co_filename.endswith(STANDARD_WAITS)
            and any(word.startswith("wait") for word in self._words_at(frame))
        )

    def held_up(self, in_flight: bool) -> bool:
        """Whether the training thread is in communication now. DDP waits inside the backward pass."""
        frame = _innermost_frames().get(self._trainer.thread)
        return frame is not None and (
            self._communicating(frame) or (in_flight and "torch/autograd/" in frame.f_code.co_filename)
        )

    def describe(self, now: float) -> tuple[Json, list[Json]]:
        """The training thread's stack, and the arguments of each send or receive that blocks a thread."""
        tops = _innermost_frames()
        blocked = [frame for frame in tops.values() if self._communicating(frame)]
        self._trainer.choose(tops)
        frame = tops.get(self._trainer.thread)
        words = self._words_at(frame) if frame else []
        position = frame and (id(frame.f_code), frame.f_lasti)
        if self._position not in (None, position):
            self._moved = now
        self._position = position
        frames = [[clean(f.f_code.co_filename), clean(f.f_code.co_name), f.f_lineno or 0] for f in outwards(frame)]
        stack = {
            "frames": frames,
            "thread": self._trainer.native_id(),
            "words": words,
            "blocked": bool(blocked),
            "interpreting": words == ["loop"] or now - self._moved < 3,
        }
        transfers = [
            dict({name: top.f_locals.get(name) for name in _TRANSFER_ARGUMENTS}, op=_TRANSFERS[top.f_code.co_name])
            for top in blocked
            if top.f_code.co_name in _TRANSFERS and top.f_code.co_filename.endswith(COMMUNICATION_FILES[0])
        ]
        return stack, transfers

    def note_progress(self) -> None:
        self._position, self._moved = None, 0.0
        if self._trainer.wants_a_look():
            self._trainer.note(_innermost_frames())
