"""Which line of a stack the engineer should look at first."""

import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile

from nccl_exporter.events.probe import Frame
from nccl_exporter.text import printable
from nccl_probe.probe_parts.frames import is_generated, is_own, is_standard, package_of

_FROM_CPP = "a thread with no Python, such as the backward pass"
_LOOPS = frozenset({"train", "fit", "pretrain", "_inner_training_loop", "_fit_impl"})
_WRAPPER = re.compile(r"_?(?:wrap|decorat|inner$)|__|<")
_LOADER, _WORKER = "torch/utils/data/dataloader.py", "torch/utils/data/_utils/worker.py"


def describe_frame(frame: Frame) -> str:
    return printable(f"{posixpath.basename(frame.file)}:{frame.line} in {frame.function}", 120)


def user_frame(frames: Sequence[Frame]) -> str:
    """The innermost line of the job's own code, unless that only started a framework's loop."""
    own = next((frame for frame in frames if is_own(frame.file)), None)
    inside = [frame for frame in takewhile(lambda frame: frame is not own, frames) if _is_of_a_library(frame)]
    if loop := next((frame for frame in inside if frame.function in _LOOPS), None):
        package = package_of(loop.file)
        steps = (frame for frame in inside if package_of(frame.file) == package)
        telling = next((frame for frame in steps if not _WRAPPER.match(frame.function)), loop)
        caller = f", called from {posixpath.basename(own.file)}:{own.line}" if own else ""
        return f"{describe_frame(telling)} ({printable(f'{package}{caller}', 70)})"
    written = [frame for frame in frames if not is_generated(frame.file)]
    return next(map(describe_frame, [own] if own else inside or written or frames), "")


def _is_of_a_library(frame: Frame) -> bool:
    return not (is_standard(frame.file) or is_generated(frame.file) or "/torch/" in frame.file)


def calling_line(frames: Sequence[Frame] | None) -> str:
    """Of a recorded call. None stands for frames that were not recorded."""
    return "" if frames is None else user_frame(frames) or _FROM_CPP


def waits_for_loader(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "_try_get_data" and frame.file.endswith(_LOADER) for frame in frames)


def at_a_batch(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """A DataLoader worker's own frames, without those that a fork left it. Empty if it only waits for a task."""
    own = tuple(takewhile(lambda frame: not frame.file.endswith(_WORKER), frames))
    return own if len(own) < len(frames) and not all(is_standard(frame.file) for frame in own) else ()
