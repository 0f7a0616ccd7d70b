"""py-spy's JSON as a stack. Its first thread need not be the main one."""

import re
from collections.abc import Callable

import msgspec

from nccl_exporter.events.probe import Frame, Stack
from nccl_probe.probe_parts.frames import (
    COMMUNICATION_FILES,
    DISPATCHER_FILES,
    STANDARD_WAITS,
    TELLING_WORDS,
    likely_trainer,
)

_TELLING_WORDS = re.compile(rf"\b({'|'.join(TELLING_WORDS)})\(|^\s*(with) [\w.]+:")
_MAX_FRAMES = 64
_MAX_THREADS = 32


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int

    def __post_init__(self) -> None:
        self.name = self.name.rpartition(".")[2]  # Some versions put the class first; the probe does not.


class _SpyThread(msgspec.Struct):
    frames: list[_SpyFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def parse_dump(data: bytes, pid: int, source_line: Callable[[Frame], str]) -> Stack:
    """Raises ValueError. `source_line` gives a frame's line of code, or nothing."""
    try:
        threads = msgspec.json.decode(data, type=list[_SpyThread])
    except msgspec.DecodeError as error:
        raise ValueError(f"py-spy printed no stacks: {error}") from None
    if not threads:
        raise ValueError("py-spy found no Python thread")
    # The interpreter lists its oldest thread last.
    main = next((t for t in threads if t.thread_name == "MainThread" or t.os_thread_id == pid), threads[-1])
    candidates = [main, *(thread for thread in threads[:_MAX_THREADS] if thread is not main)]
    trainer = candidates[likely_trainer([[(f.filename, f.name) for f in each.frames] for each in candidates])]
    blocked = False
    words: tuple[str, ...] = ()
    for thread in candidates:
        for top in [frame for frame in _frames(thread) if not frame.file.endswith(DISPATCHER_FILES)][:1]:
            if top.file.endswith(COMMUNICATION_FILES):
                blocked = True
            elif not top.file.endswith(STANDARD_WAITS):
                found = tuple(match[1] or match[2] for match in _TELLING_WORDS.finditer(source_line(top)[:500]))
                blocked = blocked or any(word.startswith("wait") for word in found)
                words = found if thread is trainer else words
    return Stack(
        frames=_frames(trainer), thread=None if trainer is main else trainer.os_thread_id, words=words, blocked=blocked
    )


def _frames(thread: _SpyThread) -> tuple[Frame, ...]:
    return tuple(Frame(f.filename[-500:], f.name[:200], max(f.line, 0)) for f in thread.frames[:_MAX_FRAMES])
