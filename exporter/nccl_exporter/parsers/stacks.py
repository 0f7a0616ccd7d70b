"""py-spy's JSON as a stack. Its first thread need not be the main one."""

import re
from collections.abc import Callable

import msgspec

from nccl_exporter.events.probe import Frame, Stack
from nccl_probe.probe_parts.frames import (
    COMMUNICATION_FILES,
    DISPATCHER_FILES,
    NO_ANSWERS,
    POLLED_NAMES,
    POLLING,
    STANDARD_WAITS,
    TELLING_WORDS,
    Place,
    likely_trainer,
)
from nccl_probe.probe_parts.waits import is_input_file, runs_a_future, waits_for_future

_TELLING_WORDS = re.compile(rf"\b({'|'.join(TELLING_WORDS)})\(|^\s*(with) [\w.]+:")
_LOOKS_FOR_A_FILE = re.compile(rf"\s*(?:while|if) .*\b(?:{'|'.join(POLLED_NAMES)})\(")
_ASKS = rf"(?![\w.]*\b(?:{'|'.join(NO_ANSWERS)})\()[\w.]+\("
# The lines above a sleep, as probe_parts/polling.py reads their bytecode.
_ASKS_UNTIL_ANSWERED = re.compile(
    rf"(?:^\s*while (?:not {_ASKS}|{_ASKS}[^)\n]*\) (?:[<>]|[!=]=|is )).*\n(?:\s*(?:print|log[\w.]*)\(.*\n)*"
    rf"|^\s*(?:while|for) .*\n\s*if {_ASKS}.*\n\s*(?:break|return).*\n)\Z",
    re.MULTILINE,
)
_POLLING_LINES = 3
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
    trainer = candidates[likely_trainer(list(map(_places, candidates)))]
    blocked = False
    words: tuple[str, ...] = ()
    for thread in candidates:
        for top in [frame for frame in _frames(thread) if not frame.file.endswith(DISPATCHER_FILES)][:1]:
            if top.file.endswith(COMMUNICATION_FILES):
                blocked = True
            elif not (top.file.endswith(STANDARD_WAITS) or is_input_file(top.file)):
                found = tuple(match[1] or match[2] for match in _TELLING_WORDS.finditer(source_line(top)[:500]))
                blocked = blocked or any(word.startswith("wait") for word in found)
                words = found if thread is trainer else words
    frames = _frames(trainer)
    if "sleep" in words and _polls(frames[0], source_line):
        words += (POLLING,)
    workers = [each for each in candidates if each is not trainer and runs_a_future(_places(each))]
    return Stack(
        frames=frames,
        thread=None if trainer is main else trainer.os_thread_id,
        words=words,
        blocked=blocked,
        thread_frames=_frames(workers[0]) if len(workers) == 1 and waits_for_future(_places(trainer)) else (),
    )


def _polls(top: Frame, source_line: Callable[[Frame], str]) -> bool:
    above = (Frame(top.file, top.function, line) for line in range(max(top.line - _POLLING_LINES, 1), top.line + 1))
    lines = [source_line(frame)[:500] + "\n" for frame in above]
    return any(map(_LOOKS_FOR_A_FILE.match, lines)) or bool(_ASKS_UNTIL_ANSWERED.search("".join(lines[:-1])))


def _places(thread: _SpyThread) -> list[Place]:
    return [(frame.filename, frame.name) for frame in thread.frames]


def _frames(thread: _SpyThread) -> tuple[Frame, ...]:
    return tuple(Frame(f.filename[-500:], f.name[:200], max(f.line, 0)) for f in thread.frames[:_MAX_FRAMES])
