"""Which line of a stack is the job's own."""

import posixpath
import re
from collections.abc import Sequence

from nccl_exporter.events.probe import Frame
from nccl_exporter.text import printable

_INSTALLED = ("/site-packages/", "/dist-packages/")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/|^<frozen ")
_FROM_CPP = "a thread with no Python, such as the backward pass"


def _is_installed(frame: Frame) -> bool:
    return any(folder in frame.file for folder in _INSTALLED)


def is_standard(frame: Frame) -> bool:
    return not _is_installed(frame) and _STANDARD.search(frame.file) is not None


def _describe(frame: Frame) -> str:
    return printable(f"{posixpath.basename(frame.file)}:{frame.line} in {frame.function}", 120)


def user_frame(frames: Sequence[Frame]) -> str:
    """The innermost line of the job's own code; failing that, of a library other than PyTorch."""
    outside = [frame for frame in frames if not is_standard(frame) and "/torch/" not in frame.file]
    own = [frame for frame in outside if not _is_installed(frame)]
    return next(map(_describe, own or outside or frames), "")


def calling_line(frames: Sequence[Frame] | None) -> str:
    """Of a recorded call. None stands for frames that were not recorded."""
    return "" if frames is None else user_frame(frames) or _FROM_CPP
