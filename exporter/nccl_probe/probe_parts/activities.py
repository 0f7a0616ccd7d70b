"""What the training thread does at one moment. `nccl_exporter.events.pace.Activity` says what each name means."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from opcode import opname
from types import CodeType, FrameType
from typing import Iterator, NamedTuple, Tuple

from .frames import STANDARD_WAITS, is_generated, is_standard
from .host import Host
from .waits import is_in_input_code

Stack = Tuple[Tuple[str, str, int], ...]  # files, functions and lines, the innermost first
Spot = Tuple[str, Stack]  # an activity, and where

_COMPILING_FILES = ("torch/_dynamo/convert_frame.py", "triton/compiler/", "torch/utils/cpp_extension.py")
_COMPILING = ("_compile_fx_inner", "autotune_to_one_config")
_LOADING_FILES = ("torch/utils/data/", "-packages/torchdata/", "-packages/ray/data/", "-packages/datasets/")
# Plain "checkpoint" is as often the recomputation of activations.
_SAVING = re.compile(r"_*(?:async_|maybe_)?(?:save|write|load|dump)_?\w*(?:checkpoint|ckpt|pretrained|snapshot)")
_SAVING_NAMES = ("save", "async_save", "save_file", "save_model", "save_state")
_SAVING_FILES = ("/torch/", "/safetensors/", "/accelerate/")
_EVALUATING = re.compile(
    r"estimate_loss|_*(?:run_|do_)?(?:eval|evaluate|evaluation|validate|validation)"
    r"(?:_loop|_step|_model|_epoch|_and_\w+)?"
)
_DEEPEST, _KEPT_AT_EACH_END = 256, 8

_WAITING_CALLS = frozenset(("sleep", "acquire"))
_HOST_CALLS = frozenset(
    ("monotonic", "perf_counter", "time", "open", "read", "readline", "write", "flush", "fsync", "loads", "dumps")
)
_LOOPING = ("JUMP_BACKWARD", "JUMP_ABSOLUTE", "POP_JUMP_BACKWARD", "FOR_ITER", "RESUME")
# The instructions that load a name, and how many low bits of their argument are flags.
_NAME_SHIFTS = {
    "LOAD_NAME": 0,
    "LOAD_METHOD": 0,
    "LOAD_GLOBAL": int(sys.version_info >= (3, 11)),
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
}


class _Function(NamedTuple):
    activity: str  # of all that it calls, or empty
    is_telling: bool  # it is not PyTorch's or Python's own


@lru_cache(maxsize=2048)
def _function(file: str, name: str) -> _Function:
    is_telling = not ("/torch/" in file or is_standard(file) or is_generated(file))
    is_library_save = name in _SAVING_NAMES and any(part in file for part in _SAVING_FILES)
    activity = ""
    if any(part in file for part in _COMPILING_FILES) or name in _COMPILING:
        activity = "compile"
    elif "torch/distributed/checkpoint/" in file or _SAVING.match(name) or is_library_save:
        activity = "checkpoint"
    elif is_telling and _EVALUATING.fullmatch(name):
        activity = "evaluation"
    elif any(part in file for part in _LOADING_FILES):
        activity = "data"
    return _Function(activity, is_telling)


def _names_in_statement(code: CodeType, offset: int) -> Iterator[str]:
    """Backwards from that instruction. `dis` would take a millisecond to get there."""
    raw = code.co_code
    for at in range(offset, max(offset - 256, -1), -2):
        name = opname[raw[at]]
        if name == "POP_TOP" or name.startswith("STORE_"):
            return
        if name in _NAME_SHIFTS:
            high = raw[at - 1] if at and opname[raw[at - 2]] == "EXTENDED_ARG" else 0
            yield code.co_names[(high << 8 | raw[at + 1]) >> _NAME_SHIFTS[name]]


def is_plainly_on_host(top: FrameType) -> bool:
    """Any other call may be waiting for the GPU, and so for another rank."""
    code, offset = top.f_code, max(top.f_lasti, 0)
    if opname[code.co_code[offset]].startswith(_LOOPING) or is_standard(code.co_filename):
        return True
    if _WAITING_CALLS.isdisjoint(code.co_names) and _HOST_CALLS.isdisjoint(code.co_names):
        return False
    names = list(_names_in_statement(code, offset))
    return not (_WAITING_CALLS.isdisjoint(names) and _HOST_CALLS.isdisjoint(names[:1]))


def spot_of(top: FrameType, host: Host, on_gpu: bool) -> Spot:
    within, kept = set(), []
    frame: FrameType | None = top
    for _ in range(_DEEPEST):
        if frame is None:
            break
        activity, is_telling = _function(frame.f_code.co_filename, frame.f_code.co_name)
        within.add(activity)
        if is_telling or frame is top:
            kept.append(frame)
        frame = frame.f_back
    kept[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END] = []
    stack = tuple([(each.f_code.co_filename, each.f_code.co_name, each.f_lineno or 0) for each in kept])
    return _activity(top, within, host, on_gpu), stack


def _activity(top: FrameType, within: set[str], host: Host, on_gpu: bool) -> str:
    for aside in ("compile", "checkpoint", "evaluation"):
        if aside in within:
            return aside
    if host.is_communicating(top):
        return "communication"
    if "data" in within:
        return "data"
    if host.feeds_at(top):
        return "feeding"
    if _awaits_input(top):
        return "input"
    return "call" if on_gpu and not is_plainly_on_host(top) else "other"


def _awaits_input(top: FrameType) -> bool:
    caller = top.f_back if top.f_back and top.f_code.co_filename.endswith(STANDARD_WAITS[0]) else top
    return _is_input(caller.f_code.co_filename)


@lru_cache(maxsize=1024)
def _is_input(file: str) -> bool:
    return is_in_input_code([(file, "")])
