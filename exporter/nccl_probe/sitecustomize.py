"""The nccl-exporter probe: publishes this rank's place in its collectives, and never harms the job.

Python runs this file at start-up when its folder is on PYTHONPATH. NCCL_EXPORTER_PROBE=0 switches it off.
It needs Python 3.8 and the standard library, never imports torch and prints nothing. When the job makes a process
group, one thread starts, which reads PyTorch's Flight Recorder and keeps a record up to date in a memory file.

It is one file so that it can be mounted anywhere. Its modules are kept as text until they are needed, since a
read-only mount has no bytecode cache. What is not text must still compile on older Pythons.
"""

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Written by `make generate` from the files in probe_parts/. Edit those.
SOURCES: "dict[str, str]" = {
    "account": r'''"""Books each second of one attempt as training or as lost. It is kept here so that it outlives the daemon."""

from __future__ import annotations

from collections import deque
from typing import Iterator

from .wire import SLOT_SECONDS, SLOTS_KEPT, Json

_CAUSES = {
    "checkpoint": "checkpointing",
    "data": "waiting",
    "input": "waiting",
    "feeding": "waiting",
    "evaluation": "paused",
    "compile": "paused",
}
_MOVES_AT_START_UP = 3  # Setting up has its barriers and broadcasts too.
_SHORTEST_PAUSE, _LONGEST_FIRST_STEP, _LONGEST_DOUBT = 10.0, 120.0, 600.0
_GIL_WAS_HELD = 2.0
_SAME_SAVE = 5.0


def split_by_slot(began: float, ended: float) -> Iterator[tuple[int, float]]:
    """Each slot that a stretch of Unix time touches, with its seconds there."""
    for slot in range(int(began // SLOT_SECONDS), int(ended // SLOT_SECONDS) + 1):
        seconds = min(ended, (slot + 1) * SLOT_SECONDS) - max(began, slot * SLOT_SECONDS)
        if seconds > 0:
            yield slot, seconds


class Rhythm:
    """How long the rank works between two beats. A beat is a step, or where none is seen, any progress."""

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=16)
        self.usual, self.longest = 0.0, _LONGEST_FIRST_STEP

    def add(self, gap: float) -> None:
        self._gaps.append(gap)
        ordered = sorted(self._gaps)
        self.usual = ordered[(len(ordered) - 1) // 2]
        # A long gap is part of the rhythm once it has come twice.
        longest = max(3 * ordered[-2], _SHORTEST_PAUSE) if len(ordered) > 1 else max(3 * gap, _LONGEST_FIRST_STEP)
        self.longest = min(longest, self.usual + _LONGEST_DOUBT)


class Account:
    def __init__(self) -> None:
        # The probe's main thread sets these three.
        self.moves = 0
        self.is_blocked = self.has_finished = False
        self._moves_seen = self._steps = 0
        self._steps_before: int | None = None
        self._sees_steps = False
        self._activity = ""
        self._sampled_at = self._wall_ahead = self._saved_at = 0.0
        self._begin(None)

    def _begin(self, now: float | None) -> None:
        self._since, self._until = now, now or 0
        self._slots: dict[int, dict[str, float]] = {}
        self._undecided: dict[int, float] = {}
        self._rhythm = Rhythm()
        self._trained = self._gap = 0.0
        self._has_prepared, self._has_beaten_since_save = False, True

    def note(self, activity: str, steps: int, sees_steps: bool, now: float, wall_ahead: float) -> None:
        """One sample of the training thread. `steps` are those of the process's whole life."""
        began, before = self._advance(now, wall_ahead), self._activity
        self._activity = activity
        if self._steps_before is None:
            self._steps_before = steps
        steps, moves = steps - self._steps_before, self.moves
        beats = steps - self._steps + (0 if sees_steps else moves - self._moves_seen)
        if sees_steps != self._sees_steps:
            self._rhythm = Rhythm()
        if self._ends_start_up(steps, now):
            self._begin(now)
        elif self._since is not None:
            was_unseen = now - began > _GIL_WAS_HELD and before in ("checkpoint", "compile")
            self._has_beaten_since_save |= beats > 0
            self._spend(before if was_unseen else activity, began, now)
            self._decide(beats, now)
        self._steps, self._moves_seen, self._sees_steps = steps, moves, sees_steps

    def note_without_group(self, activity: str, now: float, wall_ahead: float) -> None:
        """Many jobs save once more after they have destroyed their group."""
        began = self._advance(now, wall_ahead)
        if activity == "checkpoint" and self._since is not None:
            self._spend(activity, began, now)
            self._until = now

    def _advance(self, now: float, wall_ahead: float) -> float:
        began = max(self._sampled_at or now, now - SLOTS_KEPT * SLOT_SECONDS)
        self._sampled_at, self._wall_ahead = now, wall_ahead
        return began

    def _ends_start_up(self, steps: int, now: float) -> bool:
        if self._since is None:
            return steps > 0 or self.moves > _MOVES_AT_START_UP
        # Loading a checkpoint takes one empty step, to make the optimizer's state.
        is_first_step = steps > self._steps and self._steps <= (1 if self._has_prepared else 0)
        return is_first_step and now - self._since < (SLOTS_KEPT - 1) * SLOT_SECONDS

    def _spend(self, activity: str, began: float, now: float) -> None:
        cause = _CAUSES.get(activity)
        self._has_prepared |= activity in ("checkpoint", "compile")
        self._gap += 0 if cause else now - began
        for slot, seconds in split_by_slot(began + self._wall_ahead, now + self._wall_ahead):
            if cause:
                self._book(slot, seconds, "seen", "lost", cause)
            elif self._gap <= self._rhythm.usual:
                self._book(slot, seconds, "seen")
            else:
                self._undecided[slot] = self._undecided.get(slot, 0) + seconds
        if activity == "checkpoint":
            # A save's own collectives are beats too, where no step is seen.
            if self._has_beaten_since_save and (self._sees_steps or now - self._saved_at > _SAME_SAVE):
                self._book(int((now + self._wall_ahead) // SLOT_SECONDS), 1, "save")
            self._saved_at, self._has_beaten_since_save = now, False

    def _decide(self, beats: int, now: float) -> None:
        """A rank that waits for others does not know why. The rank that holds them up books the cause."""
        gap = self._gap / max(beats, 1)
        is_pause = gap > self._rhythm.longest
        if is_pause or beats:
            claims = ("lost",) if self.is_blocked else ("lost", "paused")
            for slot, seconds in self._undecided.items():
                self._book(slot, seconds, "seen", *(claims if is_pause else ()))
            self._undecided = {}
        if beats:
            self._rhythm.add(gap)
            self._gap = 0
        self._until = now - sum(self._undecided.values())

    def _book(self, slot: int, amount: float, *claims: str) -> None:
        if slot not in self._slots:
            recent = {number: each for number, each in self._slots.items() if abs(number - slot) < SLOTS_KEPT}
            self._slots = {**recent, slot: {}}
        booked = self._slots[slot]
        for claim in claims:
            booked[claim] = booked.get(claim, 0) + amount
        if claims == ("seen",):
            self._trained += amount

    def describe(self) -> Json:
        """It is called from another thread than the one that books."""
        return {
            "since": self._since,
            "until": round(self._until, 2),
            "trained": round(self._trained, 2),
            "has_steps": self._steps > 0,
            "has_finished": self.has_finished,
            "cause": _CAUSES.get(self._activity, ""),
            "slots": {
                slot: {claim: round(amount, 1) for claim, amount in booked.copy().items()}
                for slot, booked in self._slots.items()
            },
        }
''',
    "activities": r'''"""What the training thread does at one moment. `nccl_exporter.events.pace.Activity` says what each name means."""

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
''',
    "backends": r'''"""Chooses the reader for each backend of a group, by what the process offers."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, NamedTuple

from .gloo import Gloo
from .groups import backend_of
from .hooked import Hooked
from .nccl import Nccl
from .nccl2 import Nccl2
from .reader import Reader, Trouble
from .released_gil import with_released_gil
from .settings import Settings, torch_version
from .wire import clean

_SELF_RECORDING = "_FR_SELF_RECORDING_BACKENDS"  # those that the hook leaves alone


class Backend(NamedTuple):
    name: str  # its own, which for "nccl" may be nccl2
    device: str
    is_old_nccl: bool

    @property
    def family(self) -> str:
        return family_of(self.name)


def family_of(name: str) -> str:
    return "nccl" if "nccl" in name else "gloo" if "gloo" in name else "other"


def backends_of(group: Any, tables: Any) -> list[Backend]:
    """`tables` is torch's `_world`. Each backend is given once, however many devices it serves."""
    config = getattr(tables, "pg_backend_config", {}).get(group) or tables.pg_map[group][0]
    found: dict[str, Backend] = {}
    for part in str(config).split(","):
        device, _, name = part.rpartition(":")
        device, is_old_nccl = device or ("cuda" if "nccl" in name else "cpu"), False
        # A group that is written in Python has no backend object.
        with suppress(AttributeError, RuntimeError):
            backend = backend_of(group, device)
            name, is_old_nccl = backend.name(), hasattr(backend, "uid") and "nccl" in name
        found.setdefault(name, Backend(clean(name)[:40], device, is_old_nccl))
    return list(found.values())


class Readers:
    """One reader for each recorder, kept for the life of the process."""

    def __init__(self, c10d: Any, settings: Settings) -> None:
        self._c10d, self._settings = c10d, settings
        self._made: dict[tuple[object, str], Reader[Any]] = {}

    def choose(self, group: Any, backend: Backend) -> Reader[Any] | Trouble:
        if backend.is_old_nccl:
            return self._old_nccl()
        hooks = getattr(self._c10d._world, "pg_flight_recorder_hooks", None)
        if backend.name == "gloo" and (hooks is None or "gloo" in getattr(self._c10d, _SELF_RECORDING, ())):
            dump = _native("_dump_fr_trace")
            return self._reader(Gloo, "gloo", dump) if dump else _no_dump("gloo", "2.8")
        if hooks is None or group not in hooks:
            return Trouble("no_recorder", f"the {backend.name} backend has no recorder")
        return self._hooked(group, backend)

    def _old_nccl(self) -> Reader[Any] | Trouble:
        dump = _native("_dump_nccl_trace")
        if not dump or torch_version() < (2, 5):
            return _no_dump("nccl", "2.5")
        if getattr(sys.modules["torch"].version, "hip", None):
            return Trouble("unsafe", "on ROCm, reading the recorder takes each communicator's lock")
        return self._reader(Nccl, "nccl", dump)

    def _hooked(self, group: Any, backend: Backend) -> Reader[Any] | Trouble:
        dump = _native("_dump_fr_trace")
        if not dump:
            return _no_dump(backend.name, "2.15")
        kind = Nccl2 if backend.family == "nccl" else Hooked
        reader = self._reader(kind, backend.name, dump, backend.name)
        if not reader.trouble and not reader.recorder.knows(self._c10d._world.pg_names[group]):
            return Trouble("no_recorder", f"the recorder's hook does not serve the {backend.name} backend")
        return reader

    def _reader(self, kind: type[Reader[Any]], name: str, binding: Any, backend: str | None = None) -> Reader[Any]:
        if (kind, name) not in self._made:
            self._made[kind, name] = kind(name, with_released_gil(binding, backend), self._settings)
        return self._made[kind, name]


def _native(name: str) -> Any:
    return getattr(sys.modules["torch"]._C._distributed_c10d, name, None)


def _no_dump(name: str, since: str) -> Trouble:
    if torch_version() < tuple(map(int, since.split("."))):
        return Trouble("old_pytorch", f"sequence numbers on {name} need torch {since} or later")
    return Trouble("unknown_shape", f"the function that reads the {name} recorder is gone")
''',
    "bookkeeper": r'''"""Gives the account its samples of the training thread: the pace's, or its own where the pace has failed."""

from __future__ import annotations

from .activities import spot_of
from .hooks import Hooks
from .host import Host
from .pace import Attempt, Sample


class Bookkeeper:
    def __init__(self, host: Host, hooks: Hooks) -> None:
        self._host, self._hooks = host, hooks
        self.failure: str | None = None
        self.sees_steps = False

    def note(self, attempt: Attempt, sample: Sample, now: float, wall_ahead: float) -> None:
        self.sees_steps = sample.sees_steps
        attempt.account.note(sample.activity, self._hooks.steps.count, self.sees_steps, now, wall_ahead)

    def look(self, attempt: Attempt, now: float, wall_ahead: float) -> None:
        top = self._host.training_frame()
        activity = spot_of(top, self._host, False)[0] if top else "other"
        if attempt.world.is_current():
            self.note(attempt, Sample(activity, self.sees_steps), now, wall_ahead)
        else:
            attempt.account.note_without_group(activity, now, wall_ahead)
''',
    "driver": r'''"""Tells whether the GPU driver answers, without asking it.

Reading the old NCCL backend's entries queries a CUDA event for each unfinished one, with the GIL held. If the driver
blocks, every Python thread of the rank freezes. Each group's watchdog thread makes the same queries ten times a second,
and rests in a timed wait between its rounds. A watchdog that keeps coming back to that wait is getting answers.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .pristine import sleep
from .procfs import FUTEX, read_text, timed_wait

_WATCHDOG = "pt_nccl_watchdg\n"
_LOOKS, _LOOK_EVERY = 25, 0.01


def _watchdogs(tasks: str) -> list[str]:
    found = []
    for thread in os.listdir(tasks):
        with suppress(OSError):
            if read_text(f"{tasks}/{thread}/comm") == _WATCHDOG:
                found.append(f"{tasks}/{thread}")
    return found


def _waits_begun(thread: str) -> str:
    return read_text(f"{thread}/status").partition("\nvoluntary_ctxt_switches:")[2].split()[0]


def count_watchdogs(tasks: str = "/proc/self/task") -> int:
    """A group's watchdog ends at a CUDA error, and the rank lives on if TORCH_NCCL_RETHROW_CUDA_ERRORS is 0."""
    return len(_watchdogs(tasks))


def driver_answers(tasks: str = "/proc/self/task") -> bool | None:
    """Watches each watchdog finish a round, which takes about 0.1 s. None where they cannot be seen."""
    try:
        unproven = {thread: _waits_begun(thread) for thread in _watchdogs(tasks)}
        if not unproven or not FUTEX:
            return None
        for _ in range(_LOOKS):
            sleep(_LOOK_EVERY)
            for thread, waits in list(unproven.items()):
                if _waits_begun(thread) != waits and timed_wait(read_text(f"{thread}/syscall")):
                    del unproven[thread]
            if not unproven:
                return True
    except (OSError, IndexError):
        return None
    return False
''',
    "entries": r'''"""What Flight Recorder entries say about one process group. The probe and `analyze` both read them through this.

The fields are those of torch/csrc/distributed/c10d/FlightRecorder.hpp. A dump file is untrusted and can refer to
one large value many times, so each field is checked, and only a bounded part of it is looked at.
"""

from __future__ import annotations

import math
import re
from itertools import groupby
from typing import Any, Iterable, NamedTuple, Sequence, TypeVar

_T = TypeVar("_T")
# NCCL titles a send `nccl:send 0->1` and a receive `nccl:recv 1<-0`, in ranks of the group.
_PEER = re.compile(r" \d+(?:->|<-)(\d{1,9})")
# The others may differ between members: a root passes more than the rest, and splits may be uneven.
_EQUAL_INPUTS = (
    "all_reduce",
    "all_reduce_barrier",
    "broadcast",
    "reduce",
    "_all_gather_base",
    "_allgather_base",
    "_reduce_scatter_base",
)
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
# A send captured in a CUDA graph never finishes. One that is really awaited is not passed by many later operations.
_PASSED_AT_MOST = 8
_MEMBERS_LISTED = 4
_OWN_RECORDERS = ("", "nccl", "gloo", "xccl")


def field(fields: object, key: str, kind: type[_T], default: _T) -> _T:
    if not isinstance(fields, dict):
        raise ValueError(f"the dump is damaged: {key} is not where it should be")
    value = fields.get(key)
    if value is None:
        return default
    if not isinstance(value, kind):
        raise ValueError(f"the dump is damaged: {key} has the wrong type")
    return value


def number(value: object) -> int:
    """JSON dumps write some numbers as strings."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,19}", value):
        return int(value)
    if not isinstance(value, int) or abs(value) > 2**64:
        raise ValueError("the dump is damaged: a number is missing or is not a number")
    return value


def group_title(description: str, members: Sequence[int]) -> str:
    """PyTorch's description of a group, and its members, which are given in order."""
    names = _name_members(members)
    return names if description in ("", "undefined") else f"{description}: {names}"


def peers_in(titles: Iterable[str]) -> set[int]:
    """Of the sends and receives among them, by their ranks in the group."""
    return {int(peer) for title in titles for peer in _PEER.findall(title)}


def _name_members(members: Sequence[int]) -> str:
    if len(members) > 1 and members[-1] - members[0] == len(members) - 1:
        return f"ranks {members[0]}-{members[-1]}"
    if len(members) <= _MEMBERS_LISTED:
        return f"{'rank' if len(members) == 1 else 'ranks'} {','.join(map(str, members))}"
    return f"{len(members)} ranks, {members[0]},{members[1]},{members[2]},...,{members[-1]}"


class Entry:
    __slots__ = ("done", "fields", "is_gloo", "is_transfer", "library", "op", "p2p_seq", "retired", "seq", "title")

    def __init__(self, fields: dict[str, Any]) -> None:
        self.title = field(fields, "profiling_name", str, "")[:100]
        self.fields = fields
        self.library, _, call = self.title.rpartition(":")
        self.op = call.partition(" ")[0]
        self.seq = number(fields.get("collective_seq_id", fields.get("seq_id")))
        # None in schema 1.x, where one counter serves both kinds.
        self.p2p_seq = number(fields["p2p_seq_id"]) if "p2p_seq_id" in fields else None
        self.is_transfer = fields.get("is_p2p") is True or self.op in ("send", "recv")
        self.is_gloo = self.library == "gloo"
        self.retired = fields.get("retired") is True
        # The old NCCL backend also retires an operation that timed out. Gloo has no states, nor has every hooked one.
        has_states = "state" in fields and not self.is_gloo and self.library in _OWN_RECORDERS
        self.done = fields["state"] == "completed" if has_states else self.retired

    @property
    def op_id(self) -> int:
        return number(self.fields.get("op_id", self.seq))

    @property
    def is_hooked(self) -> bool:
        """Whether FlightRecorderHook wrote it. The hook records transfers one by one, and counts `op_id` from 0."""
        if self.is_gloo:
            return bool(self.p2p_seq) or self.op_id < self.seq
        return self.library not in _OWN_RECORDERS

    @property
    def runs_in_order(self) -> bool:
        """Whether the group's collectives end in the order of their calls. Gloo, for one, runs several at once."""
        return self.library.startswith("nccl") or not (self.is_gloo or self.is_hooked)

    @property
    def group_name(self) -> str | None:
        group = self.fields.get("process_group")
        name = group[0] if isinstance(group, (list, tuple)) and group else group
        return name if isinstance(name, str) and name else None

    @property
    def order(self) -> int | None:
        """Its place among the rank's calls in all groups. On gloo, where groups run apart, that binds nothing."""
        place = self.fields.get("record_id") if self.runs_in_order else None
        return place if isinstance(place, int) and 0 <= place < 2**62 else None

    @property
    def has_started(self) -> bool:
        """On the GPU. Without timing, no entry ever says so."""
        return self.fields.get("state") == "started"

    def frames(self) -> list[tuple[str, str, int]] | None:
        """The file, function and line of each caller, innermost first. Empty for a call from a thread of C++."""
        if "frames" not in self.fields:
            return None
        return [
            (field(each, "filename", str, "")[-500:], field(each, "name", str, "")[:200], field(each, "line", int, 0))
            for each in field(self.fields, "frames", list, [])[:64]
        ]

    @property
    def timeout(self) -> float | None:
        return max(number(self.fields.get("timeout_ms") or 0), 0) / 1e3 or None

    def inputs(self) -> list[tuple[int, str]]:
        """The count and type of each tensor's elements."""
        sizes, types = (field(self.fields, key, list, [])[:64] for key in ("input_sizes", "input_dtypes"))
        names = [name[:20] if isinstance(name, str) else "values" for name in types] + ["values"] * len(sizes)
        return [(math.prod(map(number, size[:32])), name) for size, name in zip(sizes, names) if isinstance(size, list)]

    @property
    def size_bytes(self) -> int:
        return sum(count * _ELEMENT_BYTES.get(name, 1) for count, name in self.inputs())

    @property
    def shape(self) -> tuple[int, str] | None:
        """Only where every member must pass the same."""
        inputs = self.inputs() if self.op in _EQUAL_INPUTS else []
        return inputs[0] if len(inputs) == 1 else None

    @property
    def follows_hidden_transfers(self) -> bool:
        """In gloo's own recorder, `op_id` counts the sends and receives for which it has no entries."""
        return self.is_gloo and not self.is_hooked and self.op_id != self.seq


class Operation:
    """One call, or one batch of sends and receives, whose last entry speaks for all its parts."""

    __slots__ = ("done", "is_transfer", "last", "launching", "parts")

    def __init__(self, parts: list[Entry]) -> None:
        self.parts, self.last = parts, parts[-1]
        self.is_transfer = parts[0].is_transfer or self.last.is_transfer
        self.done = self.last.done
        self.launching = False  # the host is still inside the call

    @property
    def op(self) -> str:
        return (self.parts[0] if self.is_transfer else self.last).op

    @property
    def number(self) -> int:
        return self.last.p2p_seq if self.is_transfer and self.last.p2p_seq is not None else self.last.seq

    @property
    def is_closed(self) -> bool:
        """Whether a batch has been launched. The old NCCL backend then adds an entry; its parts never finish."""
        return "coalesced" in self.last.op.lower()

    @property
    def peers(self) -> list[int]:
        """By their ranks in the group. Of several, some may have done their part."""
        return sorted(peers_in(part.title for part in self.parts))


class Standing(NamedTuple):
    enqueued: int
    completed: int
    mixed: bool  # the group has sent or received too, which moves its status counters
    collectives: list[Operation]  # all that the entries show, oldest first
    unfinished: list[Operation]  # of those
    transfers: list[Operation]  # the unfinished sends, receives and batches of them, oldest first


def by_group(entries: Sequence[Any]) -> dict[int, list[Entry]]:
    """By pg_id, an index that means something in one process only."""
    groups: dict[int, list[Entry]] = {}
    for fields in entries:
        entry = Entry(fields)
        groups.setdefault(number(fields.get("pg_id", 0)), []).append(entry)
    return groups


def standing(entries: Sequence[Entry], last_enqueued: int | None = None) -> Standing:
    """`last_enqueued` is the group's status counter, which moves when a call hands its work to NCCL's watchdog."""
    last = entries[-1]
    same_call = _hooked_call if last.is_hooked else lambda entry: (entry.seq, entry.p2p_seq)
    operations = [Operation(list(parts)) for _, parts in groupby(entries, same_call)]
    first = operations[0]
    # A batch's last entry is not marked as a transfer, and the ring may have lost the parts that would tell.
    if len(first.parts) == 1 and first.last.op == "coalesced" and first.last.p2p_seq:
        first.is_transfer = True
    if last_enqueued is not None and not (last.is_gloo or last.is_hooked):
        _find_unlaunched(operations, last_enqueued)
    collectives = [operation for operation in operations if not operation.is_transfer]
    unfinished = _unfinished_collectives(collectives)
    return Standing(
        enqueued=last.seq,
        completed=max(unfinished[0].last.seq - 1, 0) if unfinished else last.seq,
        mixed=last.follows_hidden_transfers or bool(last.p2p_seq) or len(collectives) < len(operations),
        collectives=collectives,
        unfinished=unfinished,
        transfers=_unfinished_transfers(operations),
    )


def _hooked_call(entry: Entry) -> object:
    """Equal for neighbours that may be parts of one batch. The hook marks no batch, so only their callers can tell."""
    if entry.done or not entry.is_transfer or entry.is_gloo:
        return entry
    frames = entry.frames() or []
    for depth, (file, function, _) in enumerate(frames):
        if file.endswith("/distributed_c10d.py") and function == "batch_isend_irecv":
            return frames[depth + 1 :]
        if file.endswith("/distributed_c10d.py") and function in ("send", "recv"):
            return entry
    return None


def _unfinished_collectives(collectives: list[Operation]) -> list[Operation]:
    """The hook never retires a call that raised an error, so one that later ones have passed is not waited for."""
    unfinished, passed_by = [], 0
    for operation in reversed(collectives):
        entry = operation.last
        if operation.done:
            passed_by += 1
        elif not passed_by or (not entry.runs_in_order and (passed_by <= _PASSED_AT_MOST or not entry.is_hooked)):
            unfinished.append(operation)
    return unfinished[::-1]


def _find_unlaunched(operations: list[Operation], last_enqueued: int) -> None:
    """Look at the newest operations, which the watchdog has never been given."""
    newest = operations[-1]
    if newest.last.retired or newest.number == last_enqueued:
        return
    # Under blocking wait there is no watchdog, and the counter stays at -1.
    if last_enqueued < 0 and any(operation.done for operation in operations[:-1]):
        return
    if newest.done:
        # Its event has not been recorded yet, and such an event reads as complete.
        newest.done, newest.launching = False, True
    elif last_enqueued >= 0 or not newest.is_closed:
        while operations and operations[-1].is_transfer and not operations[-1].is_closed:
            if operations[-1].last.retired or operations[-1].number == last_enqueued:
                break
            operations.pop()  # captured in a CUDA graph


def _unfinished_transfers(operations: list[Operation]) -> list[Operation]:
    unfinished, passed_by = [], 0
    for operation in reversed(operations):
        if operation.done:
            passed_by += 1
        # A batch that was captured in a CUDA graph has parts, and nothing that closes it.
        elif operation.is_transfer and (
            operation.is_closed
            or ((len(operation.parts) == 1 or operation.last.is_hooked) and passed_by <= _PASSED_AT_MOST)
        ):
            unfinished.append(operation)
    return unfinished[::-1]
''',
    "frames": r'''"""What a Python frame says about a thread. The daemon reads py-spy's stacks by the same lists."""

from __future__ import annotations

import re
from typing import Sequence, Tuple

COMMUNICATION_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/utils.py",
    "torch/futures/__init__.py",
    "torch/nn/parallel/distributed.py",
)
# A functional collective reaches the backend through these, and so does any other operator. The caller tells which.
DISPATCHER_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
# Waits in the standard library have Python frames of their own, so any other `wait` is a Work's or a store's.
STANDARD_WAITS = ("/threading.py", "/synchronize.py", "/connection.py")
SOCKET_WORDS = ("recv", "recv_into", "send", "sendall", "connect", "select", "poll")
TELLING_WORDS = ("wait", "wait_tensor", "sleep", "acquire", *SOCKET_WORDS)
# Two more words. The line's last call is `get`, as of a queue written in C; it sleeps in a loop that polls.
GET, POLLING = "get", "polling"
POLLED_NAMES = ("exists", "isfile", "isdir", "is_file", "is_dir", "listdir", "glob", "stat", "access")
# A loop that asks only these waits for time to pass, or for a thread of its own.
NO_ANSWERS = ("time", "monotonic", "perf_counter", "now", "is_set")
TRAINING_FILES = (*COMMUNICATION_FILES, "torch/autograd/__init__.py", "torch/optim/optimizer.py")

_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_STANDARD = re.compile(r"/lib(?:64)?/python3\.\d+t?/|^<frozen ")
# Inductor files its code under the next two letters of its hash. A console script only calls an installed package.
_GENERATED = re.compile(r"/torchinductor_|/([a-z2-7]{2})/c\1[a-z2-7]{4,}\.py$|^<|/bin/[^/.]+$")
_JOINS = ("join", "_shutdown", "result")

Place = Tuple[str, str]  # a frame's file and function


def package_of(file: str) -> str | None:
    found = _INSTALLED.search(file)
    return found[1] if found else None


def is_standard(file: str) -> bool:
    return package_of(file) is None and _STANDARD.search(file) is not None


def is_generated(file: str) -> bool:
    return _GENERATED.search(file) is not None and file != "<stdin>"


def is_own(file: str) -> bool:
    """Whether the job's authors wrote it."""
    # Ray's compiled frames carry the paths of their sources.
    return not (
        package_of(file) or is_standard(file) or is_generated(file) or "/torch/" in file or file.endswith(".pyx")
    )


def likely_trainer(stacks: Sequence[Sequence[Place]]) -> int:
    """Which thread runs the training loop, by one look. The main thread and innermost frames come first."""

    def claim(index: int) -> tuple[bool, int]:
        files = [file for file, _ in stacks[index]]
        return any(file.endswith(TRAINING_FILES) for file in files), len(files)

    with_own = [index for index, stack in enumerate(stacks) if any(is_own(file) for file, _ in stack)]
    only_joins = any(is_standard(file) and function in _JOINS for file, function in stacks[0][:2])
    if claim(0)[0] or (0 in with_own and not only_joins):
        return 0
    return max((index for index in with_own if index), key=claim, default=0)
''',
    "garbage": r'''"""Holds the garbage collector off, and times it exactly. It holds the GIL, so no sample ever finds it at work."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate, chain, compress
from operator import methodcaller
from typing import Any, Callable

from .pristine import monotonic_ns

_call_each = partial(map, methodcaller("__call__"))


def without_collecting(action: Callable[[], Any]) -> Any:
    """For an action in C. No bytecode runs meanwhile, so no thread can see the collector off, switch it, or fork."""
    was_on: list[bool] = []
    steps = chain(
        map(was_on.append, _call_each([gc.isenabled])),
        _call_each([gc.disable, action]),
        _call_each(compress([gc.enable], was_on)),
    )
    try:
        return list(steps)[2]
    except BaseException:
        if any(was_on):
            gc.enable()
        raise


def _summing_times(total: deque[int]) -> Any:
    """A property that adds the time to `total` whenever it is read."""
    return property(partial(next, map(total.append, accumulate(iter(monotonic_ns, None)))))


class GarbageClock:
    def __init__(self) -> None:
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        self._nanoseconds = 0

    def install(self) -> None:
        """The callback runs no bytecode. A signal's handler could run in that, and what it raised would be lost."""
        phases = type("Phases", (), {"start": _summing_times(self._starts), "stop": _summing_times(self._stops)})
        gc.callbacks.append(partial(getattr, phases()))

    def seconds(self) -> float:
        """In all. While a collection is under way, as in a finalizer, the starts outweigh the stops."""
        self._nanoseconds = max(self._nanoseconds, self._stops[0] - self._starts[0])
        return self._nanoseconds / 1e9
''',
    "gloo": r'''"""Reads gloo's own recorder, which has no entries for sends and receives. Reading it risks nothing."""

from __future__ import annotations

from itertools import chain

from .entries import Entry, standing
from .groups import Place
from .matching import TRUSTED_AFTER, MatchedGroup, MatchingReader
from .pristine import monotonic, sleep, time
from .recorder import Counters
from .timings import Timings
from .wire import Json

_BURST_TICK = 0.002


class GlooGroup(MatchedGroup):
    def look(self, counters: Counters, now: float) -> None:
        if counters != self.counters:
            self.counters, self.used_at = counters, now
            if self.trusted:
                self.enqueued, self.completed = counters.queued, max(counters.done, self.completed or 0)

    def read(self, entries: list[Entry]) -> list[Json]:
        found = standing(entries)
        self.enqueued, self.completed, self.mixed = found.enqueued, found.completed, found.mixed
        self.trusted = not found.mixed and found.enqueued >= TRUSTED_AFTER
        return [self.pending(operation) for operation in found.unfinished[:1]]


class Gloo(MatchingReader[GlooGroup]):
    may_stay_empty = True
    _read: list[Json] | None = None  # what entries have shown during this pause

    def new_group(self, place: Place) -> GlooGroup:
        return GlooGroup(place)

    def has_completed(self) -> bool:
        return any(counters.done > 0 for counters in self.live_counters())

    def forget_pause(self) -> None:
        self._read = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        """A transfer may have spoilt the counters since the last reading, so each pause needs one."""
        if self._read is None:
            self._read = self.read()[0]
        return self._read

    def read_last_numbers(self) -> None:
        self.read()

    def read(self) -> tuple[list[Json], dict[int, list[Entry]]]:
        entries = self.match_entries()
        pending = []
        for group in self.groups:
            if group.pg_id in entries:
                pending += group.read(entries[group.pg_id])
        return pending, entries

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        """Gloo does not record when an operation ends, so look often for a moment before reading."""
        ended: dict[tuple[int, int], float] = {}
        deadline, looked = monotonic() + seconds, time()
        self.recorder.poll()
        while monotonic() < deadline:
            sleep(_BURST_TICK)
            before, wall = self.recorder.status, time()
            if self.recorder.poll() and wall - looked < 5 * _BURST_TICK:
                for pg_id, counters in before.items():
                    done = self.recorder.status[pg_id].done
                    ended.update({(pg_id, op_id + 1): wall for op_id in range(max(counters.done, done - 8), done)})
            looked = wall

        def took(entry: Entry) -> float | None:
            end = ended.get((entry.fields["pg_id"], entry.fields["op_id"]))
            return end - entry.fields["time_created_ns"] / 1e9 if end and entry.retired else None

        timings.add(chain(*self.read()[1].values()), "host_poll", took, now)
''',
    "gpu": r'''"""Which GPU is the rank's. The driver is called through ctypes, which lets go of the GIL, and opens no context."""

from __future__ import annotations

import ctypes
import os
import sys

_CAPTURE_MODE_RELAXED = 2


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _with_context() -> list[int]:
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return []
    get_state, flags, active = _driver().cuDevicePrimaryCtxGetState, ctypes.c_uint(), ctypes.c_int()
    return [
        index
        for index in range(torch.cuda.device_count())
        if get_state(index, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
    ]


def own_gpu(bound: int | None) -> str | None:
    """Its UUID. A rank may hold a context on every GPU; then the group's bound device or the launcher tells."""
    in_use = _with_context()
    local_rank = os.environ.get("LOCAL_RANK", "")
    guesses = [bound, in_use[0] if len(in_use) == 1 else None, int(local_rank) if local_rank.isdecimal() else None]
    index = next((index for index in guesses if index in in_use), None)
    uuid = index is not None and getattr(sys.modules["torch"].cuda.get_device_properties(index), "uuid", None)
    return f"GPU-{uuid}" if uuid else None


def bind_thread() -> bool:
    """Make this thread safe for event queries, which would open a context on GPU 0 or break a graph capture."""
    in_use = _with_context()
    if in_use:
        sys.modules["torch"].cuda.set_device(in_use[-1])
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))
    return bool(in_use)
''',
    "groups": r'''"""One backend of one process group, and where the rank stands in it."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any, Iterable, NamedTuple

from .entries import Operation, group_title
from .recorder import Counters
from .wire import MAX_PEERS, Json, clean


class Place(NamedTuple):
    """Where a backend is found. `tables` is torch's `_world`."""

    group: Any
    tables: Any
    device: str
    label: str
    is_shared: bool = False  # the group has another backend too


def backend_of(group: Any, device: str) -> Any:
    backend = group._get_backend(sys.modules["torch"].device(device))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


class Group:
    """It does not keep torch's group alive, which would keep that group's threads alive."""

    def __init__(self, place: Place) -> None:
        group, tables = place.group, place.tables
        self.torch_group, self._tables, self._device = weakref.ref(group), tables, place.device
        self.name: str = tables.pg_names[group]
        self.label = clean(place.label)
        self.members: dict[int, int] = tables.pg_group_ranks[group]  # global rank to rank in the group
        self.counters = Counters()
        self.enqueued: int | None = None
        self.completed: int | None = None
        self.mixed = False  # it has sent or received too, so the counters are not its collectives' numbers
        self.used_at = 0.0
        self.partners: set[int] = set()  # ranks that it was seen to send to or receive from
        self.description = clean(getattr(group, "group_desc", ""))[:60]

    @property
    def is_destroyed(self) -> bool:
        return self.torch_group() not in self._tables.pg_names

    @property
    def in_flight(self) -> bool:
        return self.counters.queued != self.counters.done

    def backend(self) -> Any:
        """None once the group is gone."""
        group = self.torch_group()
        return None if group is None else backend_of(group, self._device)

    @property
    def timeout(self) -> float | None:
        # A group that is written in Python has no backend object, and not every backend has options.
        with suppress(AttributeError, RuntimeError):
            return float(self.backend().options._timeout.total_seconds())
        return None

    def _title(self) -> str:
        return group_title(self.description, sorted(self.members))

    def describe(self) -> Json:
        numbers = {"enqueued": self.enqueued, "completed": self.completed}
        return {"name": self.label, "torch_name": clean(self.name), "size": len(self.members), **numbers}

    def global_rank(self, group_rank: int) -> int | None:
        return next((rank for rank, index in self.members.items() if index == group_rank), None)

    def note_partners(self, group_ranks: Iterable[int]) -> None:
        if len(self.partners) < MAX_PEERS:
            self.partners.update(rank for rank in map(self.global_rank, group_ranks) if rank is not None)

    def unknown(self, seq: int | None) -> Json:
        """An operation that only the counters show."""
        where = {"group": self.label, "seq": seq, "group_title": self._title()} if seq else {}
        return {"op": "unknown", "timeout": self.timeout, **where}

    def pending(self, operation: Operation) -> Json:
        pending: Json = {"op": clean(operation.op), "timeout": operation.last.timeout, "order": operation.last.order}
        if self.counters.started >= 0:
            pending["started"] = operation.last.has_started
        if not operation.is_transfer:
            shape, pending["group_title"] = operation.last.shape, self._title()
            return dict(pending, group=self.label, seq=operation.number, shape=shape and f"{shape[0]} {shape[1]}")
        pending["one_way"] = len(operation.parts) == 1
        peers = [peer for peer in map(self.global_rank, operation.peers[:MAX_PEERS]) if peer is not None]
        return dict(pending, peer=peers[0]) if len(peers) == 1 else dict(pending, batch_peers=peers)
''',
    "history": r'''"""The rank's past in slices of whole steps: the latest ones, and some from when it ran at its best."""

from __future__ import annotations

import math
from collections import deque
from typing import Sequence

from .activities import Spot
from .own_time import OwnTime

SLICE_SECONDS = 5.0
_RECENT_SECONDS, _FEWEST_RECENT, _MOST_RECENT = 80.0, 8, 16
_FEWEST_IN_BEST, _MOST_IN_BEST = 6, 32
_POINTS_KEPT = 120
# Steps this much longer than those around them held a checkpoint, an evaluation or the like.
_INTERRUPTED = 1.5
_ALIKE = 0.05
# By then, longer steps are the job's new normal: its batches may have grown on purpose.
_BEST_LASTS = 6 * 3600.0
_MOST_SPOTS = 256


class Slice:
    def __init__(self, began: float) -> None:
        self.began = self.ended = began
        self.steps = self.samples = self.calls = 0
        self.recorded_seconds: float | None = None  # in communication, by the recorder
        self.spots: dict[Spot, float] = {}
        self.worker_looks: list[bool] = []  # whether the one looked at was busy
        self.own_times: list[OwnTime] = []
        self.gpu_waits: dict[int, float] = {}  # by step: how long its operations ran

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    def add(self, spot: Spot, seconds: float) -> None:
        if len(self.spots) >= _MOST_SPOTS and spot not in self.spots:
            spot = spot[0], ()
        self.spots[spot] = self.spots.get(spot, 0) + seconds


def _median(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def mean_step(slices: Sequence[Slice]) -> float:
    return sum(each.seconds for each in slices) / sum(each.steps for each in slices)


def _uninterrupted(slices: Sequence[Slice]) -> list[Slice]:
    usual = _median([each.step_seconds for each in slices])
    return [each for each in slices if each.step_seconds <= _INTERRUPTED * usual]


class History:
    def __init__(self) -> None:
        self.slices: deque[Slice] = deque(maxlen=_MOST_RECENT)
        self.points: deque[tuple[float, float]] = deque(maxlen=_POINTS_KEPT)  # each slice's end and step time
        self.best: list[Slice] = []
        self.at_best_until = 0.0
        self.noise = 0.0  # how much one slice's step time differs from the usual, as a ratio
        self._changes: deque[float] = deque(maxlen=_POINTS_KEPT)

    def usual_step(self) -> float:
        return _median([seconds for _, seconds in list(self.points)[-3:]]) if self.points else 0

    def recent(self) -> list[Slice]:
        wanted = round(_RECENT_SECONDS / _median([each.seconds for each in self.slices]))
        return _uninterrupted(list(self.slices)[-max(wanted, _FEWEST_RECENT) :])

    def add(self, newest: Slice) -> None:
        if self.slices:
            self._changes.append(abs(math.log(newest.step_seconds / self.slices[-1].step_seconds)))
            self.noise = _median(self._changes)
        self.slices.append(newest)
        self.points.append((newest.ended, newest.step_seconds))
        if len(self.slices) >= _FEWEST_IN_BEST:
            self._keep_best(_uninterrupted(list(self.slices)[-_FEWEST_IN_BEST:]))
        good = mean_step(self.best) * (1 + _ALIKE) if self.best else math.inf
        if all(each.step_seconds <= good for each in list(self.slices)[-2:]):
            self.at_best_until = newest.ended

    def _keep_best(self, latest: list[Slice]) -> None:
        """The best is a usual good time, and no lucky one: only a clear gain replaces it."""
        margin = max(_ALIKE, 3 * self.noise / math.sqrt(len(latest)))
        ratio = mean_step(latest) / mean_step(self.best) if self.best else 0
        if not self.best or ratio < 1 - margin or latest[-1].ended - self.at_best_until > _BEST_LASTS:
            self.best, self.at_best_until = latest, latest[-1].ended
        elif ratio <= 1 + margin and len(self.best) < _MOST_IN_BEST:
            # The newest slices wait, as a slowdown may have just begun in them.
            self.best += [each for each in latest[:-2] if each.began > self.best[-1].began]
''',
    "hooked": r'''"""Reads a recorder that PyTorch's FlightRecorderHook fills. The hook owns no CUDA events, so reading risks nothing.

Its counters give `op_id`, which counts every call of a group from 0, sends and receives included. A group with two
backends has one count for both.
"""

from __future__ import annotations

from itertools import chain

from .entries import Entry, Standing, standing
from .groups import Place
from .matching import TRUSTED_AFTER, MatchedGroup, MatchingReader
from .recorder import Counters
from .timings import Timings
from .wire import MAX_PEERS, Json

_MARKS_KEPT = 32


class HookedGroup(MatchedGroup):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.is_shared = place.is_shared
        self.tells_ends = True  # otherwise the hook retires each call at once, and `done` never moves
        self._known = (-1, 0)  # an `op_id`, and how many collectives had been called by then
        self._marks: list[tuple[int, int]] = []  # the same, for calls that were unfinished at earlier looks

    def look(self, counters: Counters, now: float, count: int | None = None) -> None:
        """`count` is the backend's own count of its collectives, and must have been taken before `counters`."""
        if counters == self.counters and count in (None, self.enqueued):
            return
        self.counters, self.used_at = counters, now
        if count is None:
            op_id, count = self._known
            count += max(counters.queued - op_id, 0) if self.trusted else 0
        else:
            self._known = counters.queued, count
        done = counters.done if self.tells_ends else counters.queued
        marks = [*self._marks[:_MARKS_KEPT], (counters.queued, count)]
        self._marks = [mark for mark in marks if mark[0] > done]
        # Each unfinished call is taken for a collective, so beside transfers this is a lower bound.
        surely_completed = max(called - max(op_id - done, 0) for op_id, called in marks)
        self.enqueued, self.completed = count, max(self.completed or 0, surely_completed)

    def read(self, entries: list[Entry], counters: Counters) -> None:
        """Takes its numbers from all its entries in the ring. `counters` were taken before those."""
        found, last = standing(entries), entries[-1]
        self.counters, self.mixed = counters, found.mixed
        self.enqueued, self.completed = found.enqueued, found.completed
        self.trusted = not (found.mixed or self.is_shared) and found.enqueued >= TRUSTED_AFTER
        self.tells_ends = counters.done >= 0 or not last.retired or last.fields["state"] == "completed"
        self._known, self._marks = (last.op_id, found.enqueued), []


class Hooked(MatchingReader[HookedGroup]):
    """For a backend that waits on the host, such as gloo or MPI."""

    _read: dict[int, Standing] | None = None  # what entries have shown during this pause

    def new_group(self, place: Place) -> HookedGroup:
        return HookedGroup(place)

    def has_completed(self) -> bool:
        """Where no end is told, a rank that calls again has got through its first call."""
        may_hide_ends = self.name != "gloo"
        return any(each.done >= 0 or (may_hide_ends and each.queued > 0) for each in self.live_counters())

    def forget_pause(self) -> None:
        self._read = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        if self._read is None or self.moved_since_reading():
            self._read = {pg_id: standing(own) for pg_id, own in self.read().items()}
        pending: list[Json] = []
        for group in self.groups:
            if group.pg_id in self._read:
                found = self._read[group.pg_id]
                # A transfer ends only once it is waited for, and holds nothing up until then.
                operations = found.unfinished[:1] or (found.transfers if stack["blocked"] else [])
                pending += map(group.pending, operations[:MAX_PEERS])
        return pending

    def read(self) -> dict[int, list[Entry]]:
        entries = self.match_entries()
        for group in self.groups:
            if group.pg_id in entries:
                group.read(entries[group.pg_id], self.counters_at_reading(group.pg_id))
        if not all(group.tells_ends for group in self.groups):
            self.note = f"the {self.name} backend does not tell when an operation ends, so its numbers count calls"
        return entries

    def read_last_numbers(self) -> None:
        self.read()

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        entries = self.read()
        if seconds:
            timings.add(chain(*entries.values()), "host_poll", _gloo_duration, now)


def _gloo_duration(entry: Entry) -> float | None:
    """Gloo reports a collective's end at once. Another backend may learn of it much later."""
    ended = entry.fields.get("time_discovered_completed_ns")
    is_prompt = entry.is_gloo and not entry.is_transfer
    return (ended - entry.fields["time_created_ns"]) / 1e9 if ended and is_prompt else None
''',
    "hooks": r'''"""All that the probe has the job's own threads run."""

from __future__ import annotations

from contextlib import suppress

from .garbage import GarbageClock
from .steps import Steps


class Hooks:
    def __init__(self) -> None:
        self.steps, self.garbage = Steps(), GarbageClock()
        self._is_installed = False

    def install(self) -> None:
        """In the thread that makes a group, which is then in no optimizer's step. An old PyTorch has no such hook."""
        if not self._is_installed:
            self._is_installed = True
            self.garbage.install()
            with suppress(Exception):
                self.steps.install()
''',
    "host": r'''"""Where this process's Python threads stand."""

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
''',
    "loop": r'''"""The probe's thread: when it looks, samples and publishes. Three errors in a row stop it for good."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .hooks import Hooks
from .host import OWN_THREADS
from .own_time import GOLDEN
from .pristine import allocate_lock, get_ident, monotonic, sleep, start_new_thread, time
from .probe import TICK, Probe
from .publisher import Publisher
from .sampler import Sampler
from .settings import Settings
from .wire import clean

PUBLISH_EVERY = 0.8
LONGEST_REST = 1.75 * TICK
# How long gloo's completions are watched before its entries are sampled.
BURST = 0.25


class Loop:
    def __init__(self, c10d: Any, settings: Settings, main_thread: int, hooks: Hooks) -> None:
        self.publisher = Publisher()
        self.probe = Probe(c10d, settings, main_thread, hooks)
        self._sampler = Sampler(self.probe.pace, self.probe.bookkeeper)
        # Held while the thread is inside torch, where a shutdown of the interpreter could abort the process.
        self.lock = allocate_lock()
        self._stopped = False
        self._published = 0.0
        self._next_look: float | None = None

    def run(self) -> None:
        OWN_THREADS.clear()  # A fork leaves its parent's.
        OWN_THREADS.add(get_ident())
        with suppress(RuntimeError):  # The job may have used up its threads.
            start_new_thread(self._sampler.run, ())
        phase, failures = 0.0, 0
        while not self._stopped:
            # Uneven ticks, so that samples do not fall into step with the training loop.
            phase = (phase + GOLDEN) % 1
            sleep(self._rest(TICK * (0.75 + phase / 2)))
            try:
                self._turn()
                failures = 0
            except Exception as error:
                # A look can fall in the middle of a group's creation or destruction.
                failures += 1
                if failures == 3:
                    self._give_up(clean(f"{type(error).__name__}: {error}"))

    def _rest(self, usual: float) -> float:
        """The usual rest, unless the probe wants its next look at about that time or sooner."""
        left = (self._next_look or float("inf")) - monotonic()
        return left if 0 < left < LONGEST_REST else usual

    def _turn(self) -> None:
        period = self.probe.sampling_period(monotonic())
        # By the wall clock, so that all ranks pause together.
        until_sample = -time() % period if period else float("inf")
        sample_is_due = until_sample < LONGEST_REST + BURST
        if sample_is_due:
            sleep(max(0, until_sample - BURST))
        with self.lock:
            if self._stopped:
                return
            if sample_is_due:
                self.probe.sample(monotonic(), min(until_sample, BURST))
            self.probe.tick(monotonic())
            now = monotonic()
            self._next_look = self.probe.next_look(now)
            if "rank" in self.probe.record and now - self._published >= PUBLISH_EVERY:
                self.publisher.open()
                self.publisher.write(self.probe.describe(now), self.probe.pace.encoded)
                self._published = now

    def _give_up(self, reason: str) -> None:
        self._stopped = self._sampler.stopped = True
        record = self.probe.record_of_failure(reason, monotonic())
        self.publisher.open()
        self.publisher.unlink()
        self.publisher.write(record)
        # The daemon finds the record by this thread's name, so the thread stays, and never wakes.
        parked = allocate_lock()
        parked.acquire()
        parked.acquire()

    def finish(self) -> None:
        """In the main thread, at exit."""
        was_running, self._stopped = not self._stopped, True
        self._sampler.stopped = True
        try:
            self._sampler.lock.acquire(timeout=2)
            if self.lock.acquire(timeout=2) and was_running and "rank" in self.probe.record:
                self.publisher.write(self.probe.last_words(monotonic()))
        finally:
            self.publisher.unlink()
''',
    "matching": r'''"""For recorders whose counters are filed under an index that only their entries link to a group."""

from __future__ import annotations

from typing import TypeVar

from .entries import Entry
from .groups import Group
from .reader import Reader
from .recorder import Counters, Dump
from .settings import Settings

# A group that has made this many collectives and no transfer is followed by its counters.
TRUSTED_AFTER = 8


class MatchedGroup(Group):
    pg_id: int | None = None
    trusted = False  # its numbers can be followed without the entries

    def look(self, counters: Counters, now: float) -> None:
        raise NotImplementedError


M = TypeVar("M", bound=MatchedGroup)


class MatchingReader(Reader[M]):
    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._seen: set[int] = set()
        self._claimed: set[int] = set()  # Destroyed groups stay in the recorder, and successors take their names.
        self._read_at: dict[int, Counters] = {}
        self._looked: dict[int, Counters] = {}

    def poll(self) -> bool:
        """Returns whether the counters moved since this was last called."""
        self.recorder.poll()
        before, self._looked = self._looked, self.recorder.status
        return before != self._looked

    def look(self, now: float) -> bool:
        has_moved = self.poll()
        for group in self.groups:
            if group.pg_id is not None:
                group.look(self.recorder.status[group.pg_id], now)
        return has_moved

    def live_counters(self) -> list[Counters]:
        """Of its groups, and of those that were first used after the entries were last read."""
        unread = [counters for pg_id, counters in self.recorder.status.items() if pg_id not in self._seen]
        return [*(group.counters for group in self.groups), *unread]

    def has_unread_groups(self) -> bool:
        return not self._seen.issuperset(self.recorder.status)

    def moved_since_reading(self) -> set[int]:
        return {pg_id for pg_id, counters in self.recorder.status.items() if counters != self._read_at.get(pg_id)}

    def counters_at_reading(self, pg_id: int) -> Counters:
        return self._read_at.get(pg_id, Counters())

    def needs_entries(self) -> bool:
        """Whether a group is new, or has moved and cannot be followed by its counters."""
        moved = self.moved_since_reading()
        return self.has_unread_groups() or any(group.pg_id in moved and not group.trusted for group in self.groups)

    def wants_samples(self, is_main: bool) -> bool:
        """Beside the main backend, its latency is of no interest."""
        return is_main or self.needs_entries()

    def match_entries(self) -> dict[int, list[Entry]]:
        """Reads all the entries, and gives each group that has some its index."""
        self.recorder.poll()
        self._read_at = self.recorder.status
        # A destroyed world's reading must leave its successor's groups unread.
        if not all(group.is_destroyed for group in self.groups):
            self._seen.update(self.recorder.status)
        entries = self.recorder.entries() if self.recorder.status and self.groups else {}
        self.recorder.poll()
        self.match(entries)
        return entries

    def match(self, entries: dict[int, list[Entry]]) -> None:
        unclaimed = {entries[pg_id][-1].group_name: pg_id for pg_id in sorted(entries.keys() - self._claimed)}
        for group in self.groups:
            # Of two with one name, the later is the live one.
            if unclaimed.get(group.name, -1) > (-1 if group.pg_id is None else group.pg_id) and not group.is_destroyed:
                group.pg_id = unclaimed[group.name]
                self._claimed.add(group.pg_id)
''',
    "naming": r'''"""The name of the probe's thread, by which the daemon finds it."""

from contextlib import suppress

THREAD_NAME = "nccl_probe"


def name_thread(name: str) -> None:
    with suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as file:
        file.write(name.encode())
''',
    "nccl": r'''"""Reads the old NCCL backend's recorder. Counters give the numbers; entries are read only where they cannot."""

from __future__ import annotations

from itertools import chain

from .driver import count_watchdogs, driver_answers
from .entries import Entry, standing
from .gpu import bind_thread
from .groups import Group, Place
from .host import Host, is_plainly_elsewhere
from .pristine import sleep
from .reader import Reader, Trouble, add_frames
from .recorder import Counters, Dump
from .settings import Settings
from .timings import Timings, gpu_duration
from .wire import MAX_PEERS, MAX_TIMINGS, Json

# The watchdog notices an end up to 0.1 s late: on average, this late.
_WATCHDOG_LAG = 0.05
_FIRST_REREAD = 5.0  # Each later one waits twice as long.


class NcclGroup(Group):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.pg_id: int = self.backend().uid
        self.issued = 0  # collectives that the host has begun to call, those captured in a CUDA graph included
        self.issued_at = 0.0
        self._mark = (0, 0)  # an unfinished transfer's number, and the collectives that came before it

    def look(self, counters: Counters, now: float) -> None:
        backend, before, (queued, _, done) = self.backend(), self.counters, counters
        if backend is not None:
            issued = backend._get_sequence_number_for_group()
        else:
            issued = self.issued if self.mixed else max(self.issued, queued)
        # Collectives alone give numbers that only rise, and that keep up with the host's own count.
        keeps_up = max(before.queued, self.issued - 1) <= max(queued, 0)
        self.mixed = self.mixed or not (keeps_up and done <= queued <= issued)
        if issued != self.issued:
            self.issued, self.issued_at = issued, now
        if counters != before:
            self.counters, self.used_at = counters, now
        if self.mixed:
            self.enqueued, self.completed = issued, max(self.completed or 0, self._surely_completed())
        elif issued:
            self.enqueued, self.completed = max(queued, 0), max(done, self.completed or 0)

    def _surely_completed(self) -> int:
        """With transfers in the group: a lower bound while it is busy, and exact once it is idle."""
        queued, _, done = self.counters
        if queued == done:
            return self.issued if self.used_at >= self.issued_at else 0
        # A number above the count of collectives is a transfer's.
        transfer, collectives = self._mark
        is_passed = done >= transfer and done > self.issued
        if queued > self.issued and (is_passed or not transfer):
            self._mark = (queued, self.issued)
        return collectives if is_passed else done if done <= self.issued else 0

    def is_launching(self) -> bool:
        """Whether the host has begun a collective that the watchdog has yet to be given, as when it connects."""
        queued = self.counters.queued
        return (self.issued == 1 and queued != 1) if self.mixed else self.issued == max(queued, 0) + 1

    def pending_by_counters(self) -> list[Json]:
        if not self.in_flight or (not self.mixed and self.completed == self.enqueued):
            return []
        if self.mixed:
            return [self.unknown(None)]
        _, started, done = self.counters
        return [dict(self.unknown((self.completed or 0) + 1), started=started > done if started >= 0 else None)]

    def pending_by_entries(self, entries: list[Entry], host_is_blocked: bool) -> list[Json]:
        found = standing(entries, self.counters.queued)
        self.mixed = self.mixed or found.mixed
        self.completed = self.issued if self.mixed and not found.unfinished else found.completed
        unfinished = [each for each in found.unfinished[:1] + found.transfers if host_is_blocked or not each.launching]
        return [self.pending(operation) for operation in unfinished[:MAX_PEERS]]

    def is_still_in_flight(self, later: Counters) -> bool:
        return later.done != self.counters.queued if self.mixed else later.done < self.counters.queued


class Nccl(Reader[NcclGroup]):
    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._enqueued_at = 0.0
        self._is_bound = False
        self._read: list[Json] | None = None  # what entries have shown during this pause
        self._reread_at, self._reread_after = 0.0, _FIRST_REREAD

    @property
    def trouble(self) -> Trouble | None:
        if self._settings.blocking_wait:  # Any later group may be made under it.
            return Trouble("unsafe", "TORCH_NCCL_BLOCKING_WAIT removes the thread that counts completions")
        return super().trouble

    def new_group(self, place: Place) -> NcclGroup:
        return NcclGroup(place)

    def look(self, now: float) -> bool:
        self.recorder.poll()
        status = {group: self.recorder.status.get(group.pg_id, Counters()) for group in self.groups}
        moved = [group for group, counters in status.items() if counters != group.counters]
        if any(status[group].queued != group.counters.queued for group in moved):
            self._enqueued_at = now
        for group in moved or self.groups:
            group.look(status[group], now)
        return bool(moved)

    def has_completed(self) -> bool:
        return any(group.counters.done > 0 for group in self.groups)

    def communicating(self, host: Host, now: float) -> bool:
        """One sample of whether an operation runs (with timing), or is unfinished (without)."""
        busy = [group for group in self.groups if group.in_flight]
        if not busy or any(group.counters.started >= 0 for group in self.groups):
            return any(group.counters.started > group.counters.done for group in busy)
        # Otherwise the watchdog's lag would hide up to 0.1 s of each gap, which is all that a late host leaves.
        sleep(_WATCHDOG_LAG)
        self.recorder.poll()
        return any(group.is_still_in_flight(self.recorder.status[group.pg_id]) for group in busy)

    def forget_pause(self) -> None:
        self._read, self._reread_after, self.is_unwatched = None, _FIRST_REREAD, False

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        # One collective captured in a CUDA graph looks the same, until the next is enqueued.
        launching = [each for each in self.groups if each.is_launching() and each.issued_at >= self._enqueued_at]
        stack["launching"] = bool(launching)
        if not may_read:
            pending = self._by_counters()
        elif self._read is None or (self._may_have_started_since() and now >= self._reread_at):
            self._reread_after *= 1 if self._read is None else 2
            self._read, self._reread_at = None, now + self._reread_after
            pending = self._unfinished(stack)
        else:
            pending = self._read
        for group in launching if stack["blocked"] else ():
            group.enqueued, group.completed = group.issued, min(group.completed or 0, group.issued - 1)
            if not any(each.get("group") == group.label for each in pending):
                pending = [*pending, group.unknown(group.issued)]
        return pending

    def _by_counters(self) -> list[Json]:
        return [pending for group in self.groups for pending in group.pending_by_counters()]

    def _may_have_started_since(self) -> bool:
        """The counter of starts only rises, so beside transfers a start need not move it."""
        starts = {pending.get("started") for pending in self._read or ()}
        return starts == {False} and any(group.mixed for group in self.groups)

    def _unfinished(self, stack: Json) -> list[Json]:
        by_counters = self._by_counters()
        # Level counters can hide an operation: a transfer that a later one has passed, or that shares its number.
        may_hide = any(group.mixed for group in self.groups) or not (is_plainly_elsewhere(stack) or stack["launching"])
        if not by_counters and (stack["blocked"] or not may_hide):
            return []
        has_lost_watchdog = count_watchdogs() < len(self.groups)
        answers = None if has_lost_watchdog else self._may_read()
        self.is_unwatched = has_lost_watchdog or answers is False
        if not answers:
            # A watchdog can only be held up by work that is unfinished.
            return by_counters or ([{"op": "unknown"}] if answers is False else [])
        self._read = self._read_entries(stack["blocked"])
        return self._read

    def _read_entries(self, host_is_blocked: bool) -> list[Json]:
        entries = short = self.recorder.unfinished_entries(self._settings.can_name_frames)
        # The short form lacks the entries that close finished batches, and cannot show that a group is idle after all.
        if any(
            group.mixed or (entries[group.pg_id][-1].p2p_seq if group.pg_id in entries else group.in_flight)
            for group in self.groups
        ):
            entries = self.recorder.entries()
        # The host can be so far ahead of the GPU that the oldest unfinished operations have left the ring.
        is_far_ahead = 2 * sum(not entry.done for entry in chain(*entries.values())) > self._settings.ring
        pending = []
        for group in self.groups:
            own = entries.get(group.pg_id)
            is_lost = (
                own and is_far_ahead and not group.mixed and own[0].seq > (group.completed or 0) + 1 and not own[0].done
            )
            pending += (
                group.pending_by_entries(own, host_is_blocked) if own and not is_lost else group.pending_by_counters()
            )
        add_frames(pending, short)
        return pending

    def _may_read(self) -> bool | None:
        answers = driver_answers()
        if answers and not self._is_bound:
            self._is_bound = bind_thread()
            return driver_answers() if self._is_bound else None
        return answers

    def wants_samples(self, is_main: bool) -> bool:
        """Without timing, entries tell how long an operation was queued, which is no latency."""
        return self._settings.timed

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        if self._may_read():
            newest = self.recorder.entries(newest=2 * MAX_TIMINGS)
            timings.add(chain(*newest.values()), "gpu_timing", gpu_duration, now)
''',
    "nccl2": r'''"""Reads the hook's recorder for the new NCCL backend: nccl2, and nccl-lazy, which is built from it.

An operation is seen to end only at its group's next call or its watchdog's next round. It is never seen to start.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import chain

from .entries import Entry, standing
from .groups import Place
from .hooked import Hooked, HookedGroup
from .host import Host, is_plainly_elsewhere
from .pristine import time
from .reader import add_frames
from .recorder import Counters, Dump
from .settings import Settings
from .timings import Timings, gpu_duration
from .watchdogs import ROUND_TAKES, Watchdog, find_watchdogs
from .wire import MAX_PEERS, MAX_TIMINGS, Json

# After a timeout PyTorch tries twice to dump, and then waits for its peers, 15 s each, before it ends the process.
_OUTLIVES_TIMEOUT = 50.0
_IDLE_AFTER = 3.0
_PARTNER_SEARCHES, _SHORT_RING, _SHORT_QUEUE = 16, 2048, 100
_DURATIONS_HOLD = 200.0  # longer than any period of sampling


class Nccl2Group(HookedGroup):
    """Its numbers are the backend's own count where there is one. The hook's would take in a second backend's calls."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.keeps_count = False
        outer = place.group._get_backend(sys.modules["torch"].device(place.device))
        # nccl-lazy keeps no count. The debug wrapper waits for its peers before the call is counted.
        with suppress(RuntimeError):
            self.keeps_count = not hasattr(outer, "wrapped_pg") and outer._get_sequence_number_for_group() >= 0
        self.trusted = self.keeps_count
        self.watchdog: Watchdog | None = None

    def count(self) -> int | None:
        backend = self.backend() if self.keeps_count else None
        return None if backend is None else int(backend._get_sequence_number_for_group())

    def communicator(self) -> int:
        """Its address, or 0."""
        with suppress(AttributeError, RuntimeError):
            return int(self.backend()._comm_ptr())
        return 0

    def has_failed(self) -> bool:
        with suppress(AttributeError, RuntimeError):
            return bool(self.backend().get_error().name != "SUCCESS")
        return False

    def read(self, entries: list[Entry], counters: Counters) -> None:
        if not self.keeps_count:
            super().read(entries, counters)
        elif self.backend() is None:
            op_id, count = self._known
            count += sum(entry.op_id > op_id and not entry.is_transfer for entry in entries)
            self._known = max(op_id, entries[-1].op_id), count
            self._number(count if self.is_shared else max(count, entries[-1].seq), len(standing(entries).unfinished))

    def _number(self, count: int, unfinished: int) -> None:
        # A group that connects at its first call counts that call only afterwards.
        self.enqueued = max(count, unfinished)
        self.completed = self.enqueued - unfinished

    def waits(self, entries: list[Entry]) -> list[Json]:
        """`entries` must hold all its unfinished operations that are still in the ring."""
        count, (queued, _, done) = self.count(), self.counters
        has_only_collectives = count == queued + 1
        if has_only_collectives and queued > done and (not entries or entries[0].op_id > done + 1):
            self._number(queued + 1, queued - done)
            return [self.unknown(done + 2)]  # It has left the ring.
        found = standing(entries) if entries else None
        collectives, transfers = (found.unfinished, found.transfers) if found else ([], [])
        waits = [self.pending(operation) for operation in (collectives[:1] + transfers)[:MAX_PEERS]]
        if count is not None and (count or collectives or self.pg_id is not None):
            self._number(count, len(collectives))
            for wait in waits[:1] if collectives else ():
                wait["seq"] = (self.completed or 0) + 1
        return waits


class Nccl2(Hooked):
    groups: list[Nccl2Group]  # type: ignore[assignment]

    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._waits: list[Json] | None = None  # what entries have shown during this pause
        self._failed_at: float | None = None
        self._moved_at = self._search_at = 0.0
        self._search_after = 1.0  # Each search that leaves a watchdog missing doubles it.
        self._timed_share: float | None = None
        self._timed_at, self._timed_until_ns = 0.0, 0
        self._partner_searches = _PARTNER_SEARCHES

    def new_group(self, place: Place) -> Nccl2Group:
        self._search_at, self._search_after = 0.0, 1.0
        return Nccl2Group(place)

    def look(self, now: float) -> bool:
        self.recorder.poll()
        matched = {group: group.pg_id for group in self.groups if group.pg_id is not None}
        moved = [group for group, pg_id in matched.items() if self.recorder.status[pg_id] != group.counters]
        # A call moves the counters just before it is counted, so the count may still catch up when they are at rest.
        counts = {group: group.count() for group in moved or matched}
        has_moved = self.poll()
        for group, count in counts.items():
            group.look(self.recorder.status[matched[group]], now, count)
        if has_moved:
            self._moved_at = now
        if has_moved and self._failed_at is None:
            self._waits = None
        self._look_at_watchdogs(now)
        return has_moved

    def look_for_partners(self) -> None:
        """Calls that a group's count of collectives lacks are transfers. A few short readings show with whom."""
        sending = [each for each in self.groups if each.keeps_count and each.counters.queued > (each.enqueued or 0) + 1]
        unfinished = sum(each.counters.queued - each.counters.done for each in self.groups)
        if sending and self._partner_searches and self._settings.ring <= _SHORT_RING and unfinished <= _SHORT_QUEUE:
            self._partner_searches -= 1
            self.recorder.unfinished_entries(with_frames=False)
        super().look_for_partners()

    def _look_at_watchdogs(self, now: float) -> None:
        active = self._active(now)
        for group in active:
            if group.watchdog:
                group.watchdog.look(group.in_flight, now)
        # A group that is reconfigured gets a new thread. Under blocking wait there is none.
        lacking = [group for group in active if group.watchdog is None or group.watchdog.is_stuck(now)]
        if lacking and now >= self._search_at and not self._settings.blocking_wait:
            by_communicator = {group.communicator(): group for group in lacking}
            found = find_watchdogs(by_communicator.keys() - {0})
            for communicator, watchdog in found.items():
                by_communicator[communicator].watchdog = watchdog
            self._search_after *= 1 if len(found) == len(lacking) else 2
            self._search_at = now + self._search_after
        self.is_unwatched = any(group.watchdog and group.watchdog.is_stuck(now) for group in active)

    def _active(self, now: float) -> list[Nccl2Group]:
        used = [group for group in self.groups if group.counters.done >= 0]
        return [group for group in used if group.in_flight or now - group.used_at < _IDLE_AFTER]

    def next_look(self, now: float) -> float | None:
        """Just after the next round of the watchdog that has gone unwatched longest."""
        watchdogs = [group.watchdog for group in self._active(now) if group.watchdog and group.watchdog.due > now]
        if not watchdogs or self._has_durations(now) or now - self._moved_at >= _IDLE_AFTER:
            return None
        return min(watchdogs, key=lambda watchdog: watchdog.watched_at).due + ROUND_TAKES

    def has_completed(self) -> bool:
        return any(counters.done >= 0 for counters in self.live_counters())

    def outlives_timeout(self, now: float) -> bool:
        """A timeout frees the training thread, which runs on until PyTorch ends the process."""
        if not self._waits or not any(group.has_failed() for group in self.groups):
            self._failed_at = None
            return False
        self._failed_at = self._failed_at or now
        return now - self._failed_at < _OUTLIVES_TIMEOUT

    def _has_durations(self, now: float) -> bool:
        return self._timed_share is not None and now - self._timed_at < _DURATIONS_HOLD

    def communicating(self, host: Host, now: float) -> float | None:
        """Groups' rounds fall at different moments, so their shares are added. Too high a share blames nobody."""
        if self._settings.blocking_wait:
            return super().communicating(host, now)
        active = self._active(now)
        if now - self._moved_at >= _IDLE_AFTER:
            return bool(self._waits) if self._waits is not None else any(group.in_flight for group in active)
        if self._has_durations(now):
            return self._timed_share
        watchdogs = [group.watchdog for group in active if group.watchdog]
        return min(sum(each.busy_share for each in watchdogs), 1) if len(watchdogs) == len(active) else None

    def forget_pause(self) -> None:
        self._waits = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        if self._waits is None:
            self._waits = self._read_waits(now)
        # With no watchdog, an operation that nobody waits for is not seen to end.
        return [] if self._settings.blocking_wait and is_plainly_elsewhere(stack) else self._waits

    def _read_waits(self, now: float) -> list[Json]:
        entries = short = self.recorder.unfinished_entries(self._settings.can_name_frames)
        self.match(short)
        if self._needs_all_entries(short):
            with_frames = {entry.fields["record_id"]: entry for entry in chain(*short.values())}
            entries = {
                pg_id: [with_frames.get(entry.fields["record_id"], entry) for entry in own]
                for pg_id, own in self.read().items()
            }
        waits = []
        for group in self.groups:
            own = []
            if group.pg_id is not None:
                group.look(self.recorder.status[group.pg_id], now, group.count())
                own = entries.get(group.pg_id, [])
            waits += group.waits(own)
        add_frames(waits, short)
        return waits

    def _needs_all_entries(self, unfinished: dict[int, list[Entry]]) -> bool:
        """For a group with no count, or to tell a wait from a call that raised an error and has been passed."""
        moved, status = self.moved_since_reading(), self.recorder.status
        return (
            self.has_unread_groups()
            or any(not group.keeps_count and group.pg_id in moved for group in self.groups)
            or any(own[0].op_id < status.get(pg_id, Counters()).done for pg_id, own in unfinished.items())
        )

    def _lacks_numbers(self) -> bool:
        """Where a group has no count, a first send would put its numbers out until the entries were read."""
        has_unmatched_moves = not self._claimed.issuperset(self.moved_since_reading())
        return has_unmatched_moves or self.has_unread_groups() or not all(group.keeps_count for group in self.groups)

    def wants_samples(self, is_main: bool) -> bool:
        """Without timing, entries tell how long an operation was queued, which is no latency."""
        return self._settings.timed or self._lacks_numbers()

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        if self._lacks_numbers():
            counts = {group: group.count() for group in self.groups if group.pg_id is None}
            by_group = self.read()
            for group, count in counts.items():
                if count and group.pg_id is None:  # A whole ring of other calls has come since its last.
                    group.enqueued = group.completed = count
        else:
            by_group = self.recorder.entries(newest=2 * MAX_TIMINGS)
        if self._settings.timed and by_group:
            newest = sorted(chain(*by_group.values()), key=lambda entry: entry.fields["record_id"])[-2 * MAX_TIMINGS :]
            timings.add(newest, "gpu_timing", gpu_duration, now)
            self._note_share(newest, now)

    def _note_share(self, entries: list[Entry], now: float) -> None:
        """The share of the time since the last sample, or as far back as these go, in which operations ran."""
        since, until = max(self._timed_until_ns, entries[0].fields["time_created_ns"]), int(time() * 1e9)
        ended = [entry for entry in entries if (entry.fields.get("time_discovered_completed_ns") or 0) > since]
        # Each part of a batch has the whole batch's duration.
        durations = {(entry.fields["pg_id"], entry.seq, gpu_duration(entry) or 0) for entry in ended}
        seconds = sum(duration for _, _, duration in durations)
        if seconds and until > since:
            self._timed_share = min(seconds / ((until - since) / 1e9), 1)
            self._timed_at, self._timed_until_ns = now, until
''',
    "own_time": r'''"""Measures the rank's own time in single steps, by looking many times during each.

Quick steps cannot all be afforded. The choice goes by a step's number alone, so every rank measures the same ones.
"""

from __future__ import annotations

from typing import NamedTuple

GOLDEN = 0.6180339887
_LOOKS_PER_STEP = 16
_ONE_STEP_IN = 5.0  # seconds
_QUICKEST_STEP = 0.02


class OwnTime(NamedTuple):
    """By the even looks and by the odd ones. What only one of them shows is the sampling's noise."""

    step: int
    even: float
    odd: float
    garbage: float  # the part of both that went to collecting it


def next_chosen(count: int, usual_step: float) -> int:
    """The golden ratio keeps the choice out of step with any rhythm of the job's, such as ranks that take turns."""
    step = count + 1
    while step * GOLDEN % 1 >= usual_step / _ONE_STEP_IN:
        step += 1
    return step


class StepTimer:
    def __init__(self) -> None:
        self.due = float("inf")  # when it wants its next look
        self._chosen: int | None = None
        self._began: float | None = None  # the chosen step, if it is under way
        self._looked_at = self._garbage_before = self._garbage = 0.0
        self._looks = 0
        self._own, self._seen = [0.0, 0.0], [0.0, 0.0]

    @property
    def is_measuring(self) -> bool:
        return self._began is not None

    def follow(self, count: int, ended: float, usual_step: float, garbage: float, now: float) -> OwnTime | None:
        """`count` steps had ended by `ended`. Returns a measurement once its step is over."""
        measured = None
        if self._began is not None and count != self._chosen:
            if count - 1 == self._chosen and all(self._seen):
                measured = self._result(count, ended - self._began, garbage - self._garbage_before)
            self._began = None
        if usual_step < _QUICKEST_STEP:
            self.due = float("inf")
            return measured
        gap = usual_step / _LOOKS_PER_STEP
        if self._began is None:
            self._choose(count, ended, usual_step, garbage, now)
        if self._began is not None:
            self.due = now + gap * 2 ** min(self._looks // (2 * _LOOKS_PER_STEP), 16)  # The step may never end.
        elif self._chosen is not None:
            expected = ended + (self._chosen - count - 0.2) * usual_step
            self.due = max(expected, now + max(gap, (now - expected) / 8))
        return measured

    def _choose(self, count: int, ended: float, usual_step: float, garbage: float, now: float) -> None:
        if self._chosen is None or count > self._chosen:
            self._chosen = next_chosen(count - 1, usual_step)
        if count != self._chosen:
            return
        if now - ended > usual_step / 4:
            self._chosen = next_chosen(count, usual_step)
            return
        self._began = self._looked_at = ended
        self._garbage_before = self._garbage = garbage
        self._looks, self._own, self._seen = 0, [0.0, 0.0], [0.0, 0.0]

    def note(self, is_own: bool, garbage: float, now: float) -> None:
        seconds, half = max(now - self._looked_at - (garbage - self._garbage), 1e-6), self._looks % 2
        self._seen[half] += seconds
        self._own[half] += seconds if is_own else 0
        self._looked_at, self._garbage = now, garbage
        self._looks += 1

    def _result(self, step: int, seconds: float, garbage: float) -> OwnTime:
        even, odd = (garbage + max(seconds - garbage, 0) * own / seen for own, seen in zip(self._own, self._seen))
        return OwnTime(step, round(even, 4), round(odd, 4), round(garbage, 4))
''',
    "pace": r'''"""Follows the rank's pace: its steps, what its training thread does, and its own time. The time is an argument."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from .account import Account
from .activities import Spot, spot_of
from .history import SLICE_SECONDS, History, Slice
from .hooks import Hooks
from .host import Host
from .own_time import GOLDEN, StepTimer
from .pipeline import place_in_pipeline
from .profiles import describe_history
from .settings import Settings
from .wire import MAX_PACE_BYTES
from .workers import Workers
from .world import World

_SAMPLE_EVERY, _SAMPLES_TO_A_WORKER = 0.25, 4
# Collectives that go on for this long with no step are no evaluation. The optimizer may be in a CUDA graph.
_STEPS_LAST, _STEPS_MISSED = 1800.0, 20
_WARM_UP_STEPS, _WARM_UP_LASTS = 16, 60.0  # before such a graph is captured
_GOLDEN_PARTS = (1 / (4 + GOLDEN), 1 - GOLDEN, GOLDEN, 1 - 1 / (4 + GOLDEN))  # No simple fraction is near these.
_NOT_OWN = ("communication", "call", "feeding")
_EXPORTED_AS = {"input": "data", "feeding": "data", "evaluation": "other", "call": "other"}


class Sample(NamedTuple):
    """What the account takes from one of the pace's."""

    activity: str
    sees_steps: bool


class Attempt:
    """What the probe's main thread tells this one, of one default group."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.account = Account()
        self.recorded_seconds = self.recorded_share = 0.0  # in communication
        self.is_recorded = False

    def note_communication(self, share: float | None, seconds: float) -> None:
        self.recorded_share, self.is_recorded = share or 0, share is not None
        self.recorded_seconds += self.recorded_share * seconds


class Pace:
    def __init__(self, host: Host, settings: Settings, hooks: Hooks) -> None:
        self._host, self._settings, self._hooks = host, settings, hooks
        self.wall_ahead = 0.0  # the Unix time less the monotonic
        self.failure: str | None = None
        self.attempt: Attempt | None = None
        self.sample: Sample | None = None  # if the latest look took one
        self._seconds = dict.fromkeys(("data", "checkpoint", "compile", "gc", "communication", "other"), 0.0)
        self.encoded = "null"
        self._meaning: object = None  # of a step. The history holds only while it stays the same.
        self._history, self._timer = History(), StepTimer()
        self._open: Slice | None = None
        self._count = self._count_at_open = self._calls_at_open = 0
        self._ended = self._recorded_at_open = self._garbage = 0.0
        self._sampled_at = self._sample_due = self._looked_at = 0.0
        self._spans: object = None
        self._workers, self._samples = Workers(), 0

    def totals(self) -> dict[str, float]:
        return {} if self.failure else {name: round(seconds, 2) for name, seconds in self._seconds.items()}

    def look(self, now: float) -> float:
        """Returns when it wants its next look."""
        attempt, self.sample = self.attempt, None
        if attempt is None or not attempt.world.is_current():
            self._sampled_at = self._looked_at = now
            return now + _SAMPLE_EVERY
        self._count_steps(attempt, now)
        garbage, usual = self._hooks.garbage.seconds(), self._history.usual_step()
        measured = self._timer.follow(self._count, self._ended, usual, garbage, now)
        if measured and self._open:
            self._open.own_times.append(measured)
        is_due = now >= self._sample_due
        if is_due or self._timer.is_measuring:
            spot = self._spot(attempt.world)
            if self._timer.is_measuring:
                self._timer.note(spot[0] not in _NOT_OWN, garbage, now)
            if is_due:
                self._note_sample(spot, attempt, garbage, now)
                gap = _sampling_gap(usual)
                self._sample_due = self._sample_due + gap if now - self._sample_due < gap / 2 else now + gap
        self._close_slice_if_due(attempt)
        self._looked_at = now
        # For long steps the ordinary samples are close enough together.
        return self._sample_due if usual > 16 * _SAMPLE_EVERY else min(self._sample_due, self._timer.due)

    def _count_steps(self, attempt: Attempt, now: float) -> None:
        steps = self._hooks.steps
        count, ended = steps.ends[-1] if steps.ends else (0, 0.0)
        has_steps = count > 1
        if has_steps and now - ended > self._longest_without_a_step():
            # A job that merely stands still keeps its history.
            is_moving = attempt.world.calls_begun() - self._calls_at_open > _STEPS_MISSED * self._calls_per_step()
            has_steps = self._meaning == (attempt, steps.leaders) and not is_moving
        if not has_steps:
            count, ended = attempt.world.calls_begun(), self._ended
            if count != self._count:
                ended = (max(self._looked_at, now - (self._history.usual_step() or now)) + now) / 2
        meaning = attempt, steps.leaders if has_steps else None
        if meaning != self._meaning or count < self._count:
            self._meaning, self._history, self._timer = meaning, History(), StepTimer()
            self._open, self.encoded = None, "{}"  # which tells that it is too early
        elif self._open is None and count != self._count:
            self._open_slice(attempt, count, ended)
        self._count, self._ended = count, ended

    def _longest_without_a_step(self) -> float:
        (_, before), (count, ended) = self._hooks.steps.ends[-2], self._hooks.steps.ends[-1]
        return max(_STEPS_LAST if count > _WARM_UP_STEPS else _WARM_UP_LASTS, _STEPS_MISSED * (ended - before))

    def _calls_per_step(self) -> float:
        return max((each.calls / each.steps for each in self._history.slices), default=0)

    def _spot(self, world: World) -> Spot:
        top = self._host.training_frame()
        if top is None:
            return "other", ()
        on_gpu = world.backend.family == "nccl"
        activity, stack = spot_of(top, self._host, on_gpu)
        if activity == "communication" and not world.knows_partners():
            world.note_transfer(self._host.transfer_at(top))
        # DDP waits inside the backward pass.
        if activity == "other" and not on_gpu and "torch/autograd/" in stack[0][0] and world.is_in_flight():
            activity = "communication"
        return activity, stack

    def _note_sample(self, spot: Spot, attempt: Attempt, garbage: float, now: float) -> None:
        elapsed = now - (self._sampled_at or now)
        collecting = min(garbage - self._garbage, elapsed)
        self._sampled_at, self._garbage = now, garbage
        activity, seconds = spot[0], elapsed - collecting
        self.sample = Sample(activity, self._sees_steps)
        # Only timing tells how much of a host's wait for its GPU is communication.
        shared = seconds * attempt.recorded_share if activity == "call" and self._settings.timed else 0
        self._seconds["gc"] += collecting
        self._seconds["communication"] += shared
        self._seconds[_EXPORTED_AS.get(activity, activity)] += seconds - shared
        if self._open:
            self._open.samples += 1
            self._open.add(spot, seconds)
            if collecting:
                self._open.add(("gc", ()), collecting)
            self._samples += 1
            is_busy = None if self._samples % _SAMPLES_TO_A_WORKER else self._workers.is_next_busy()
            if is_busy is not None:
                self._open.worker_looks.append(is_busy)

    def _open_slice(self, attempt: Attempt, count: int, began: float) -> None:
        self._open, self._count_at_open = Slice(began), count
        self._calls_at_open, self._recorded_at_open = attempt.world.calls_begun(), attempt.recorded_seconds

    def _close_slice_if_due(self, attempt: Attempt) -> None:
        """By the wall clock, so that all ranks' slices hold much the same steps."""
        closing = self._open
        if closing is None:
            return
        earliest = closing.began + SLICE_SECONDS / 2
        if self._ended < earliest + -(earliest + self.wall_ahead) % SLICE_SECONDS:
            return
        closing.ended, closing.steps = self._ended, self._count - self._count_at_open
        closing.recorded_seconds = attempt.recorded_seconds - self._recorded_at_open if attempt.is_recorded else None
        closing.calls = attempt.world.calls_begun() - self._calls_at_open
        self._history.add(closing)
        self._open_slice(attempt, self._count, self._ended)
        self._add_gpu_waits(attempt.world)
        self.encoded = self._encode(attempt.world)

    @property
    def _sees_steps(self) -> bool:
        return self._meaning == (self.attempt, self._hooks.steps.leaders)

    def _add_gpu_waits(self, world: World) -> None:
        """From the last reading of the recorder's entries. The first and last steps in it may not be whole."""
        spans = world.timed_spans()
        if not spans or spans is self._spans or not self._sees_steps:
            return
        self._spans, ends = spans, list(self._hooks.steps.ends)
        times = [at for _, at in ends]
        waits: dict[int, float] = defaultdict(float)
        for called_at, seconds in zip(spans[::2], spans[1::2]):
            waits[bisect_left(times, called_at - self.wall_ahead)] += seconds
        for place in sorted(waits)[1:-1]:
            step, ended = ends[place]
            for each in self._history.slices:
                if each.began < ended <= each.ended:
                    each.gpu_waits[step] = round(waits[place], 5)

    def _encode(self, world: World) -> str:
        fields = {
            "steps": self._count if self._sees_steps else None,
            "on_gpu": world.backend.family == "nccl",
            "timed": self._settings.timed,
            **place_in_pipeline(world.groups, world.identity["rank"], world.identity["world_size"]),
            **describe_history(self._history),
        }
        text = json.dumps(fields, separators=(",", ":"))
        return text if len(text) <= MAX_PACE_BYTES else "null"


def _sampling_gap(usual_step: float) -> float:
    """A whole number of steps and a golden part of one, so that a few samples cover all of a step evenly."""
    if not usual_step:
        return _SAMPLE_EVERY * GOLDEN * 1.5
    if usual_step > 2 * _SAMPLE_EVERY:
        return usual_step / (round(usual_step / _SAMPLE_EVERY - GOLDEN) + GOLDEN)
    steps = _SAMPLE_EVERY / usual_step
    return usual_step * min((round(steps - part) + part for part in _GOLDEN_PARTS), key=lambda n: abs(n - steps))
''',
    "pipeline": r'''"""The rank's place in a pipeline, by the groups in which it sends and receives."""

from __future__ import annotations

import re
from typing import Sequence

from .groups import Group
from .wire import MAX_PEERS, Json

_PIPELINE, _RING = re.compile(r"(?i)pipe|(?<![a-z])pp(?![a-z])"), re.compile(r"(?i)context|(?<![a-z])cp(?![a-z])")


def place_in_pipeline(groups: Sequence[Group], rank: int, world_size: int) -> Json:
    """In a group made for the pipeline, the rank's number is its stage. In the world's, only its partners tell."""
    named = [group for group in groups if _PIPELINE.search(group.description)]
    sending = [group for group in groups if (group.mixed or group.partners) and not _RING.search(group.description)]
    for group in named + sorted(sending, key=lambda group: min(group.members) - max(group.members)):
        if len(group.members) > 1 and (group in named or len(group.members) < world_size):
            return {"sends": True, "stage": group.members.get(rank)}
    partners = {partner for group in sending for partner in list(group.partners)}
    return {"sends": bool(sending), "partners": sorted(partners)[:MAX_PEERS]}
''',
    "polling": r'''"""Whether a sleep is part of a loop that only waits for something to come, which may be another rank's work."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Iterator, Sequence

from .frames import NO_ANSWERS, POLLED_NAMES

# A longer loop does more than wait.
_LONGEST_LOOP = 48
_COMPARISONS = ("COMPARE_OP", "CONTAINS_OP", "IS_OP")
_NO_RETURN = ("JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_FORWARD", "RAISE", "RERAISE", "RETURN")

Loop = Sequence[dis.Instruction]


def is_in_polling_loop(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    for jump in instructions:
        if "JUMP" in jump.opname and jump.argval <= offset < jump.offset:
            loop = [each for each in instructions if jump.argval <= each.offset <= jump.offset]
            if len(loop) > _LONGEST_LOOP:
                return False
            return not _names(loop).isdisjoint(POLLED_NAMES) or _asks_until_answered(loop, offset)
    return False


def _names(instructions: Loop) -> set[object]:
    loads = (each for each in instructions if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST")
    return {each.argval for each in loads}


def _asks_until_answered(loop: Loop, offset: int) -> bool:
    """Whether it sleeps on every turn, until a call returns true or compares as it should.

    `while uploading():` is not counted: what goes on for now is as often the rank's own work.
    """
    sleep = max(index for index, each in enumerate(loop) if each.offset <= offset)
    if any(0 in _following(loop, index) for index in _reached(loop, [0], stop=sleep) - {sleep}):
        return False
    expressions = list(_expressions(loop))
    answers = {part[-1].argval for _, part in expressions if part[-1].opname == "STORE_FAST" and _asks(part)}
    for index, part in expressions:
        test = part[-1].opname
        if "_IF_" not in test or not (_asks(part) or answers & _names(part)):
            continue
        goes_on, jumps = (sleep in _reached(loop, way) for way in ([index + 1], _target(loop, index)))
        sleeps_if_false = jumps == test.endswith("FALSE")
        compares = test.endswith("NONE") or any(each.opname in _COMPARISONS for each in part)
        if goes_on != jumps and (sleeps_if_false or compares):
            return True
    return False


def _asks(expression: Loop) -> bool:
    return any(each.opname.startswith("CALL") for each in expression) and _names(expression).isdisjoint(NO_ANSWERS)


def _expressions(loop: Loop) -> Iterator[tuple[int, Loop]]:
    """Each run of instructions that ends by testing, storing or dropping a value, and where it ends."""
    first = 0
    for index, each in enumerate(loop):
        if "JUMP" in each.opname or each.opname.startswith(("STORE_", "POP_TOP")):
            yield index, loop[first : index + 1]
            first = index + 1


def _target(loop: Loop, index: int) -> list[int]:
    jump = loop[index]
    return [at for at, each in enumerate(loop) if each.offset == jump.argval] if "JUMP" in jump.opname else []


def _following(loop: Loop, index: int) -> list[int]:
    return _target(loop, index) + ([] if loop[index].opname.startswith(_NO_RETURN) else [index + 1])


def _reached(loop: Loop, starts: list[int], stop: int = -1) -> set[int]:
    """The instructions that can run from there on, without leaving the loop or going past `stop`."""
    reached: set[int] = set()
    queue = list(starts)
    for index in queue:
        if index < len(loop) and index not in reached:
            reached.add(index)
            if index != stop:
                queue += _following(loop, index)
    return reached
''',
    "pristine": r'''"""What must be taken at start-up, before gevent or a test's mocks can replace it."""

from _thread import RLock, allocate_lock, get_ident, start_new_thread
from os import environ
from time import monotonic, monotonic_ns, sleep, time

__all__ = [
    "MAIN_THREAD",
    "RLock",
    "allocate_lock",
    "get_ident",
    "give_way",
    "monotonic",
    "monotonic_ns",
    "sleep",
    "start_new_thread",
    "switched_on",
    "time",
]

MAIN_THREAD = get_ident()


def give_way() -> None:
    """Lets a thread that waits for the GIL take it now, between two parts of a long task."""
    sleep(0.0005)


def switched_on() -> bool:
    return environ.get("NCCL_EXPORTER_PROBE", "").strip().lower() not in ("0", "false", "no", "off")
''',
    "probe": r'''"""Turns looks at the recorders and the host into records. The time is an argument."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from .backends import Readers
from .bookkeeper import Bookkeeper
from .gpu import own_gpu
from .groups import Group
from .hooks import Hooks
from .host import Host, joining_arguments
from .pace import Attempt, Pace
from .procfs import measure_work, stat_fields
from .reader import Reader, Trouble
from .settings import Settings
from .sockets import own_sockets
from .timings import Timings
from .traffic import Traffic
from .waits import FED_OPS, PastWaits, loads_or_saves, seems_to_await_input
from .wire import MAX_GROUPS, MAX_NOTES, Json
from .world import World, basic_identity, joining_identity

TICK = 0.4
FROZEN_AFTER = 3.0
# Entries are sampled this often for each thousand in the ring, and more often just after a group's first use.
SAMPLE_EVERY, WARM_UP_SAMPLE_EVERY, WARM_UP = 20.0, 2.0, 8.0
# Reading more than this would pause a healthy rank for over a fifth of a second.
MOST_SAMPLED = 8192


class Probe:
    def __init__(self, c10d: Any, settings: Settings, main_thread: int, hooks: Hooks) -> None:
        self._c10d, self._settings = c10d, settings
        self._host = Host(main_thread)
        self.pace = Pace(self._host, settings, hooks)
        self.bookkeeper = Bookkeeper(self._host, hooks)
        self._world: World | None = None
        self._readers = Readers(c10d, settings)
        self._groups: list[Group] = []  # They outlive their world, so that its last numbers stay.
        self._timings = Timings()
        self._traffic = Traffic()
        self.record: Json = {"pid": os.getpid(), "start_ticks": int(stat_fields("self")[19])}
        self._progress: float | None = None
        self._pauses: list[tuple[float, float]] = []
        self._past_waits = PastWaits()
        self._is_feed_pause = False  # it awaits input, or waits to be fed
        self._calls_begun: int | None = None
        self._groups_used = self._unrecorded_moves = 0
        self._communication_unseen_since: float | None = None
        self._side_notes: list[str] = []
        self._has_joined = False
        self._joining: list[Json] = []  # the wait for the other ranks, before there is a first world
        self._warm_until = self._sampled_at = self._ticked = self._communicating = self._feeding = 0.0
        self._joined_at = self._looked_at = 0.0

    def tick(self, now: float) -> None:
        # The first look can come long after the group was made, and tells nothing of when that was.
        last_look, self._looked_at = self._looked_at or None, now
        if self._world and not self._world.is_current():
            self._leave_world(now)
        if not self._world and self._c10d.is_initialized():
            self._join_world(last_look, now)
        elif self._world and self._world.was_resized():
            self._begin_attempt(self._world, last_look, now)
        if not self._world:
            self._look_at_joining(now)
            return
        self._world.refresh()
        self._groups = self._world.groups
        if self._moved(self._world, now):
            self._note_progress(now)
        used = sum(len(reader.recorder.status) for reader in self._active())
        if used > self._groups_used:
            self._warm_until = now + WARM_UP
        self._groups_used = used
        self._count_communication(now)
        self._ticked = now

    def _active(self) -> list[Reader[Any]]:
        return self._world.readers if self._world else []

    def _main_reader(self) -> Reader[Any] | None:
        """That of the default group, if it works."""
        return next((reader for reader in self._active() if self._world and reader is self._world.main), None)

    def _look_at_joining(self, now: float) -> None:
        """The job's own timeout tells the daemon how long a start may take."""
        arguments = None if self._has_joined else joining_arguments()
        identity = arguments and joining_identity(arguments)
        self._joining = []
        if arguments and identity:
            self.record.update(identity)
            self._joined_at = self._joined_at or now
            timeout = arguments["timeout"]
            self._joining = [{"op": "unknown", "timeout": timeout and timeout.total_seconds()}]

    def _join_world(self, last_look: float | None, now: float) -> None:
        self._world = World(self._c10d, self._readers)
        self._begin_attempt(self._world, last_look, now)

    def _begin_attempt(self, world: World, last_look: float | None, now: float) -> None:
        self.record.update(world.identity, joined=last_look, has_rejoined=self._has_joined, first_progress=None)
        self._has_joined, self._joining = True, []
        self.pace.attempt = Attempt(world)
        self._progress = self._calls_begun = None
        self._unrecorded_moves = 0
        self._ticked = self._sampled_at = self._joined_at = now

    def _leave_world(self, now: float) -> None:
        readers, self._world = self._active(), None
        if self.pace.attempt:
            self.pace.attempt.account.has_finished = True  # A forked rank has no last words in which to say so.
        for reader in readers:
            reader.look(now)
            reader.forget_pause()
        self._read_last_numbers(readers)

    def _read_last_numbers(self, readers: list[Reader[Any]]) -> None:
        for reader in readers:
            if self._ring_length(reader) <= MOST_SAMPLED:
                reader.read_last_numbers()

    def _moved(self, world: World, now: float) -> bool:
        readers = world.readers
        if any(reader.outlives_timeout(now) for reader in readers):
            return False
        if [reader for reader in readers if reader.look(now)]:
            self._calls_begun = None
            # Waiting in the very first collective is still start-up.
            return any(reader.has_completed() for reader in readers)
        before, self._calls_begun = self._calls_begun, world.calls_begun()
        has_moved = before not in (None, self._calls_begun) and (self._progress is not None or self._calls_begun > 2)
        self._unrecorded_moves += has_moved
        return has_moved

    def next_look(self, now: float) -> float | None:
        """When a tick would tell most, if that matters."""
        return min(filter(None, (reader.next_look(now) for reader in self._active())), default=None)

    def _note_progress(self, now: float) -> None:
        # Waits for input have no rhythm to learn, and must not make the job's real hangs page later.
        if self._progress is not None and now - self._progress > FROZEN_AFTER and not self._is_feed_pause:
            recent = [pause for pause in self._pauses if now - pause[1] < 3600]
            self._pauses = sorted([*recent, (round(now - self._progress, 1), now)], reverse=True)[:4]
        if self._progress is None:
            self.record["first_progress"] = now
        self._progress, self._is_feed_pause = now, False
        if self.pace.attempt:
            self.pace.attempt.account.moves += 1
            self.pace.attempt.account.is_blocked = False
        self._past_waits.end_pause()
        self._host.note_progress()
        self._traffic.forget()
        for reader in self._active():
            reader.forget_pause()
            reader.look_for_partners()
        # Only now is the rank's own GPU sure to have a context, and the driver seen to answer.
        if "gpu_uuid" not in self.record and self._world and self._has_used_gpu():
            self.record["gpu_uuid"] = None
            with suppress(OSError):
                self.record["gpu_uuid"] = own_gpu(self._world.bound_gpu)

    def _has_used_gpu(self) -> bool:
        on_gpu = [reader for reader in self._active() if reader.is_nccl]
        return any(reader.has_completed() for reader in on_gpu) if on_gpu else self.record["backend"] != "gloo"

    def _count_communication(self, now: float) -> None:
        main = self._main_reader()
        if main is None:
            share: float | None = self.record["backend"] != "nccl" and self._host.held_up(in_flight=False)
        else:
            # A backend such as nccl-lazy leaves later groups to another reader.
            alike = [reader for reader in self._active() if reader is main or (reader.is_nccl and main.is_nccl)]
            shares = [reader.communicating(self._host, now) for reader in alike]
            share = None if None in shares else min(sum(filter(None, shares)), 1)
        self._communication_unseen_since = (self._communication_unseen_since or now) if share is None else None
        elapsed = min(now - self._ticked, 3 * TICK)
        self._communicating += (share or 0) * elapsed
        if self.pace.attempt:
            self.pace.attempt.note_communication(share, elapsed)
        if self._progress is not None and (share or 0) < 1 and self._host.feeds():
            self._feeding += (1 - (share or 0)) * elapsed

    def _ring_length(self, reader: Reader[Any]) -> int:
        """Roughly, without reading it."""
        recorded = sum(max(counters.queued, 0) for counters in reader.recorder.status.values())
        return min(self._settings.ring or recorded, max(recorded, reader.recorder.length))

    def _sampled(self) -> list[Reader[Any]]:
        main = self._main_reader()
        return [each for each in self._active() if each.recorder.status and each.wants_samples(each is main)]

    def sampling_period(self, now: float) -> float:
        """0 while the rank stands still, or sampling costs too much. Periods divide each other, so ranks keep step."""
        if not self._world or self._progress is None or now - self._progress >= FROZEN_AFTER:
            return 0
        if any(reader.has_unread_groups() for reader in self._active()):
            return WARM_UP_SAMPLE_EVERY
        lengths = [length for length in map(self._ring_length, self._sampled()) if length <= MOST_SAMPLED]
        if not lengths:
            return 0
        period = WARM_UP_SAMPLE_EVERY if now < self._warm_until else SAMPLE_EVERY
        period *= next(scale for scale in (1, 2, 4, 8) if max(lengths) <= 1024 * scale)
        # With long steps, the turn may keep falling between two of them.
        return period if now - self._sampled_at < 2 * period else TICK

    def sample(self, now: float, seconds: float) -> None:
        """Reads entries for latency, and for numbers that counters cannot give. It may take `seconds`."""
        if not self._world or not self._world.is_current():
            return
        self._sampled_at, main = now, self._main_reader()
        for reader in self._sampled():
            if self._ring_length(reader) <= MOST_SAMPLED or reader.has_unread_groups():
                reader.sample(self._timings, now, seconds if reader is main else 0)

    def _limit(self, world: World) -> Trouble | None:
        """Why there are no sequence numbers."""
        main = self._main_reader()
        is_silent = main and not main.may_stay_empty and not self._groups_used and self._unrecorded_moves
        return world.limit() or (Trouble("recorder_off", "the Flight Recorder is off") if is_silent else None)

    def _note_troubles(self, world: World) -> None:
        """In the record itself, so that they outlive the world."""
        limit, others = self._limit(world), world.side_troubles()
        trouble = limit or next(iter(others), None)
        self._side_notes = [f"some groups have no sequence numbers: {each.text}" for each in others[:3]]
        self.record.update(limit=limit and limit.text, trouble=trouble and trouble.kind)

    def _notes(self, now: float) -> list[str]:
        notes = [
            self._settings.note,
            self.pace.failure,
            self.bookkeeper.failure,
            *self._side_notes,
            *[each.note for each in self._active() if each.note][:2],
        ]
        if any(self._ring_length(reader) > MOST_SAMPLED for reader in self._sampled()):
            notes.append(f"latency is not sampled, as reading over {MOST_SAMPLED} recorder entries would pause the job")
        if self._hides_communication(now):
            notes.append("time in communication is not measured, as NCCL's watchdog threads cannot be seen")
        return list(filter(None, notes))[:MAX_NOTES]

    def _hides_communication(self, now: float) -> bool:
        """A new group's watchdog takes a moment to find."""
        return now - (self._communication_unseen_since or now) >= FROZEN_AFTER

    def describe(self, now: float) -> Json:
        """The record to publish."""
        has_begun = self._progress is not None
        if now - (self._progress or self._joined_at) < FROZEN_AFTER:
            return self._record(now)
        stack, transfers = self._host.describe(now)
        pending = list(self._joining)
        if self._world and self._world.is_current():
            for reader in self._active():
                # Before the first collective has ended, the job may not even have chosen its GPU.
                pending += reader.pending(stack, now, may_read=has_begun)
            recorded = [(each["op"], each.get("peer")) for each in pending]
            by_stack = map(self._world.pending_transfer, transfers)
            pending += [each for each in by_stack if (each["op"], each["peer"]) not in recorded]
        self._note_wait(stack, pending, now)
        return dict(
            self._record(now),
            stack=stack,
            timeout=self._world.timeout if self._world and self._world.is_current() else None,
            work=dict(measure_work(), socket_bytes=self._traffic.total(own_sockets())) if has_begun else None,
            pending=pending[: 2 * MAX_GROUPS],
            unwatched=any(reader.is_unwatched for reader in self._active()),
        )

    def _note_wait(self, stack: Json, pending: list[Json], now: float) -> None:
        is_blocked = bool(pending or stack["blocked"])
        if self.pace.attempt:
            self.pace.attempt.account.is_blocked = is_blocked
        if is_blocked:
            first = min(pending, key=lambda each: each.get("order") or 0, default={"op": ""})
            self._is_feed_pause = first["op"] in FED_OPS
            return
        places = [(file, function) for file, function, _ in stack["frames"]]
        self._is_feed_pause |= seems_to_await_input(places, stack["words"]) and not loads_or_saves(places)
        lines = [(file, line) for file, _, line in stack["frames"]]
        waited, longest = self._past_waits.look(lines, self._progress or self._joined_at, now)
        stack.update(waited=round(waited, 1), longest_wait=round(longest, 1))

    def last_words(self, now: float) -> Json:
        """The record at exit."""
        self.tick(now)
        self._read_last_numbers(self._active())
        if self.pace.attempt:
            self.pace.attempt.account.has_finished = not hasattr(sys, "last_value")  # An uncaught error sets it.
        return self._record(now)

    def record_of_failure(self, reason: str, now: float) -> Json:
        """The last record of a probe that gives up, perhaps before it could read torch's tables at all."""
        identity = {} if "rank" in self.record else basic_identity(self._c10d)
        return dict(self.record, **identity, written=now, off=reason)

    def _record(self, now: float) -> Json:
        if self._world:
            self._note_troubles(self._world)
        shown = set(sorted(self._groups, key=lambda group: -group.used_at)[:MAX_GROUPS])
        return dict(
            self.record,
            written=now,
            notes=self._notes(now),
            progress=self._progress,
            pauses=[length for length, ended in self._pauses if now - ended < 3600],
            communication_seconds=round(self._communicating, 2),
            feeding_seconds=round(self._feeding, 2),
            activity_seconds=self.pace.totals(),
            account=self.pace.attempt.account.describe() if self.pace.attempt and not self.bookkeeper.failure else None,
            hides_communication=self._hides_communication(now),
            groups=[group.describe() for group in self._groups if group in shown],
            groups_left_out=len(self._groups) - len(shown),
            timing_batch=self._timings.batch,
            timings=self._timings.recent(now),
        )
''',
    "procfs": r'''"""What /proc says about this process."""

from __future__ import annotations

import os
from typing import NamedTuple

from .wire import Json

# The rank that hosts the store answers every other rank's polling, whatever becomes of its own work.
STORE_THREAD = "pt_tcpstore"
LOADER_WORKER = "pt_data_worker"
FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_FUTEX_CLOCK_REALTIME = 0x100


class TimedWait(NamedTuple):
    variable: int  # the address of what it waits on
    deadline_address: int
    uses_wall_clock: bool
    stack_pointer: int


def timed_wait(syscall: str) -> TimedWait | None:
    """From /proc/PID/task/TID/syscall. A wait for a lock is a futex call too, but has no timeout."""
    words = syscall.split()
    if len(words) < 8 or words[0] != FUTEX or words[4] == "0x0":
        return None
    variable, operation, _, deadline, _, _, stack_pointer = (int(word, 16) for word in words[1:8])
    return TimedWait(variable, deadline, bool(operation & _FUTEX_CLOCK_REALTIME), stack_pointer)


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode("ascii", "replace")


def stat_fields(pid: object) -> list[str]:
    """/proc/PID/stat from its third field on."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def moved_bytes(io: str) -> int:
    """From /proc/PID/io. Its first counters move when a call returns, and `write_bytes` also within a long one."""
    numbers = io.split()[1::2]
    return sum(int(number) for number in (*numbers[:2], *numbers[5:6]))


def measure_work() -> Json:
    """CPU time and I/O of this process and its descendants, less the store's and the probe's own."""
    ticks = io_bytes = 0
    pids = ["self"]
    for pid in pids:
        try:
            ticks += sum(map(int, stat_fields(pid)[11:15]))
            io_bytes += moved_bytes(read_text(f"/proc/{pid}/io"))
            io_bytes -= moved_bytes(read_text("/proc/thread-self/io")) if pid == "self" else 0
            if len(pids) < 256:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    task = f"{pid}/task/{thread}"
                    pids += read_text(f"/proc/{task}/children").split()
                    if pid == "self" and read_text(f"/proc/{task}/comm").startswith(STORE_THREAD):
                        ticks -= sum(map(int, stat_fields(task)[11:13]))
                        io_bytes -= moved_bytes(read_text(f"/proc/{task}/io"))
        except OSError:
            continue
    return {"cpu_seconds": max(ticks, 0) / os.sysconf("SC_CLK_TCK"), "io_bytes": max(io_bytes, 0)}
''',
    "profiles": r'''"""Sums a history up for the record. `nccl_exporter.events.pace` defines the fields."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

from .activities import Spot
from .history import History, Slice, mean_step
from .own_time import GOLDEN
from .wire import Json, clean

_MOST_SPOTS, _MOST_STEPS, _FEWEST_LOOKS = 24, 24, 16


def describe_history(history: History) -> Json:
    if not history.slices:
        return {}
    frames: dict[tuple[str, str, int], int] = {}
    recent = history.recent()
    is_past = history.best and history.best[0].began < recent[0].began
    return {
        "recent": _period(recent, frames),
        "best": _period(history.best, frames) if is_past else None,
        "at_best_until": round(history.at_best_until, 1),
        "noise": round(history.noise / len(recent) ** 0.5, 4),
        "history": [(round(at), round(seconds, 5)) for at, seconds in history.points],
        "frames": [(_short_path(file), clean(name)[:80], max(line, 0)) for file, name, line in frames],
    }


def _short_path(file: str) -> str:
    """What is left still tells an installed package from the job's own code."""
    _, installed, rest = file.rpartition("-packages/")
    return clean(f"/site-packages/{rest[:120]}" if installed else file[-120:])


def _period(slices: Sequence[Slice], frames: dict[tuple[str, str, int], int]) -> Json:
    seconds, steps = sum(each.seconds for each in slices), sum(each.steps for each in slices)
    spots = _bounded(slices)
    sampled = sum(spots.values()) or 1
    gpu_waits = [wait for each in slices for wait in each.gpu_waits.items()]
    looks = [is_busy for each in slices for is_busy in each.worker_looks]
    return {
        "seconds": round(seconds, 1),
        "step": round(mean_step(slices), 6),
        "quick_step": round(sorted(each.step_seconds for each in slices)[(len(slices) - 1) // 4], 6),
        "calls": round(max(sum(each.calls for each in slices), 0) / steps, 2),
        "samples": sum(each.samples for each in slices),
        "recorded_share": _recorded_share(slices),
        "workers_busy": round(sum(looks) / len(looks), 2) if len(looks) >= _FEWEST_LOOKS else None,
        "spots": [(activity, [frames.setdefault(each, len(frames)) for each in stack]) for activity, stack in spots],
        "shares": [round(spent / sampled, 4) for spent in spots.values()],
        "own_times": [own for each in slices for own in each.own_times][-_MOST_STEPS:],
        # Chosen by their numbers, so that ranks which read the recorder at different times send the same steps.
        "gpu_waits": sorted(sorted(gpu_waits, key=lambda wait: wait[0] * GOLDEN % 1)[:_MOST_STEPS]),
        "gpu_wait": round(sum(wait for _, wait in gpu_waits) / len(gpu_waits), 6) if gpu_waits else None,
    }


def _recorded_share(slices: Sequence[Slice]) -> float | None:
    known = [(each.recorded_seconds, each.seconds) for each in slices if each.recorded_seconds is not None]
    recorded, seconds = map(sum, zip((0, 0), *known))
    return round(min(recorded / seconds, 1), 3) if 2 * len(known) > len(slices) else None


def _bounded(slices: Sequence[Slice]) -> Counter[Spot]:
    """The lesser spots keep only their activity."""
    spots: Counter[Spot] = Counter()
    for each in slices:
        spots.update(each.spots)
    kept: Counter[Spot] = Counter()
    for place, ((activity, stack), seconds) in enumerate(spots.most_common()):
        kept[activity, stack if place < _MOST_SPOTS else ()] += seconds
    return kept
''',
    "publisher": r'''"""Keeps the record in a memory file, and in NCCL_EXPORTER_PROBE_DIR for a daemon that cannot see processes."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from posix import close  # gevent's `os.close` would start an event loop in a forked child.

from .naming import THREAD_NAME, name_thread
from .wire import Json, encode


class Publisher:
    def __init__(self) -> None:
        self.files: dict[int, int] = {}  # descriptor to inode
        self.path: str | None = None
        self._opened = False

    def open(self) -> None:
        if self._opened:
            return
        self._opened = True
        with suppress(OSError):
            # The daemon finds the rank and the descriptor by this thread's name, which anyone may read.
            name_thread(f"{THREAD_NAME}:{self._keep(self._memory_file())}")
        folder = os.environ.get("NCCL_EXPORTER_PROBE_DIR")
        if folder:
            with suppress(OSError):
                self._open_shared(os.path.abspath(folder))

    @staticmethod
    def _memory_file() -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("nccl-probe")
        # Python builds for an old C library, such as conda's, lack memfd_create.
        return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)

    def _keep(self, descriptor: int) -> int:
        self.files[descriptor] = os.fstat(descriptor).st_ino
        return descriptor

    def _open_shared(self, folder: str) -> None:
        path = os.path.join(folder, f"{os.getpid()}-{os.urandom(6).hex()}.probe")
        descriptor = self._keep(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644))
        self.path = path
        os.fchmod(descriptor, 0o644)
        # The kernel drops this lock when the process dies, however it dies, and a fork does not inherit it.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _still_ours(self, descriptor: int) -> bool:
        """A job may close every descriptor and open files of its own under the same numbers."""
        try:
            return os.fstat(descriptor).st_ino == self.files[descriptor]
        except OSError:
            return False

    def write(self, record: Json, pace: str = "null") -> None:
        data = encode(record, pace)
        for descriptor in list(self.files):
            if not self._still_ours(descriptor):
                raise RuntimeError("the job closed the probe's file")
            try:
                os.pwrite(descriptor, data, 0)
            except OSError:
                # An empty file tells the daemon that it is blind; an old record would look like a stall.
                os.ftruncate(descriptor, 0)

    def unlink(self) -> None:
        if self.path:
            path, self.path = self.path, None
            with suppress(OSError):
                os.unlink(path)

    def forget(self) -> None:
        """In a forked child: the files are the parent's."""
        for descriptor in self.files:
            if self._still_ours(descriptor):
                close(descriptor)
        self.files, self.path = {}, None
''',
    "reader": r'''"""What the probe asks of a recorder, whichever kind it is."""

from __future__ import annotations

from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from .entries import Entry
from .groups import Group, Place
from .host import Host
from .recorder import Dump, Recorder
from .settings import Settings
from .timings import Timings
from .wire import Json, clean

G = TypeVar("G", bound=Group)


class Trouble(NamedTuple):
    """Why a backend gives no sequence numbers."""

    kind: str  # one of `nccl_exporter.events.probe.RecorderTrouble`
    text: str


class Reader(Generic[G]):
    """Follows the groups of one backend. It outlives a world, as its recorder does."""

    may_stay_empty = False  # some calls leave no trace in it
    is_unwatched = False  # a watchdog is blocked or gone, so the GPU may have completed more than is counted
    note: str | None = None  # what it cannot give

    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        self.name, self.recorder, self._settings = name, Recorder(dump), settings
        self.is_nccl = "nccl" in name
        self.groups: list[G] = []

    @property
    def trouble(self) -> Trouble | None:
        """While there is any, nothing else is asked."""
        if not self.recorder.failure:
            return None
        text = f"the {self.name} recorder reads in a shape that is not known ({self.recorder.failure})"
        return Trouble("unknown_shape", clean(text))

    def new_group(self, place: Place) -> G:
        raise NotImplementedError

    def look(self, now: float) -> bool:
        """Brings the groups' numbers up to date, cheaply, and returns whether the counters moved."""
        raise NotImplementedError

    def next_look(self, now: float) -> float | None:
        """When a look would tell most, if that matters."""
        return None

    def has_completed(self) -> bool:
        """Whether any operation of its groups has ended."""
        raise NotImplementedError

    def outlives_timeout(self, now: float) -> bool:
        """Whether the rank's wait has just failed. Whatever it does next is then no recovery."""
        return False

    def communicating(self, host: Host, now: float) -> float | None:
        """The share of this moment that goes to communication, or None if that cannot be told."""
        return host.held_up(any(group.counters.queued > group.counters.done for group in self.groups))

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        """What the rank waits in, once it has stood still. It may mark the stack as `launching`."""
        raise NotImplementedError

    def forget_pause(self) -> None:
        raise NotImplementedError

    def look_for_partners(self) -> None:
        """Tells each group whom it has been seen to send to and receive from."""
        for group in self.groups:
            group.note_partners(self.recorder.peers.pop(getattr(group, "pg_id", -1), ()))

    def has_unread_groups(self) -> bool:
        """Whether a group has no numbers until the entries are sampled."""
        return False

    def wants_samples(self, is_main: bool) -> bool:
        """`is_main` says that it serves the default group."""
        raise NotImplementedError

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        """Reads the entries of a healthy rank. It may first watch the counters for `seconds`."""
        raise NotImplementedError

    def read_last_numbers(self) -> None:
        """As the world ends. It must not ask the GPU, which may be the very thing that failed."""


def add_frames(pending: list[Json], entries: dict[int, list[Entry]]) -> None:
    """Gives the earliest call and the earliest collective their frames, which the host may have left long ago."""
    ordered = sorted((each for each in pending if each.get("order") is not None), key=lambda each: each["order"])
    calls = {each["order"]: each for each in ordered[:1] + [each for each in ordered if "seq" in each][:1]}
    for entry in chain(*entries.values()) if calls else ():
        frames = entry.frames() if entry.order in calls else None
        if frames is not None:
            calls[entry.order]["frames"] = [[clean(file), clean(name), max(line, 0)] for file, name, line in frames]
''',
    "recorder": r'''"""The calls into one of PyTorch's Flight Recorders. Each backend has its own."""

from __future__ import annotations

import pickle
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

from .entries import Entry, by_group, peers_in
from .garbage import without_collecting
from .pristine import get_ident, give_way

Dump = Callable[[bool, bool, bool], bytes]

_SCHEMA = "2."
_ENTRY_FIELDS = (
    "collective_seq_id",
    "op_id",
    "p2p_seq_id",
    "pg_id",
    "process_group",
    "profiling_name",
    "record_id",
    "retired",
    "state",
)
# What a changed signature or shape gives. Anything else, such as a CUDA error, may pass.
_SHAPE_ERRORS = (AttributeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError)


class Counters(NamedTuple):
    """Each is the number of an operation, or -1. Sends and receives move them too, by a count of their own."""

    queued: int = -1
    started: int = -1  # needs timing
    done: int = -1


class Recorder:
    """A dump in a shape that is not known raises an error, and sets `failure` for good."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._raw = b""
        self.status: dict[int, Counters] = {}  # by pg_id
        self.length = 0  # of the ring, when it was last read whole
        self.failure: str | None = None
        self.peers: dict[int, set[int]] = {}  # by pg_id: of the transfers in any reading
        self.spans: list[float] = []  # with timing, by the last whole reading: see `_spans`

    def twin(self) -> Recorder:
        """For another thread, whose polls must not hide a move from this one."""
        return Recorder(self._dump)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except _SHAPE_ERRORS as error:
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            raise

    def poll(self) -> bool:
        """Read the counters, which takes microseconds and no CUDA call, and tell whether they moved."""
        with self._noting_failure():
            raw = self._dump(False, False, False)
            if raw == self._raw:
                return False
            before, self.status, self._raw = self.status, _status(pickle.loads(raw)), raw
        return self.status != before

    def knows(self, group_name: str) -> bool:
        """Whether a hook has announced that group to this recorder."""
        with self._noting_failure():
            return group_name in pickle.loads(self._dump(False, False, False))["pg_config"]

    def entries(self, newest: int = 0) -> dict[int, list[Entry]]:
        """Takes about 10 ms for each thousand in the ring, however few are wanted. See `released_gil`."""
        with self._noting_failure():
            entries = _entries(self._dump(True, False, False))
            give_way()
            self.length = len(entries)
            self._note_peers(entries)
            self.spans = _spans(entries) if any("duration_ms" in each for each in entries[:64]) else []
            give_way()
            wanted = by_group(entries[-newest:])
            give_way()
            return wanted

    def unfinished_entries(self, with_frames: bool) -> dict[int, list[Entry]]:
        """Takes a tenth as long as all of them, or a fifth with frames."""
        with self._noting_failure():
            with _no_lazy_imports():
                raw = self._dump(True, with_frames, True)
            entries = _entries(raw)
            self._note_peers(entries)
            return by_group(entries)

    def _note_peers(self, entries: list[Any]) -> None:
        for pg_id, title in {(entry["pg_id"], entry["profiling_name"]) for entry in entries if entry.get("is_p2p")}:
            self.peers.setdefault(pg_id, set()).update(peers_in([title]))


def _spans(entries: list[Any]) -> list[float]:
    """By turns, the Unix time at which an operation was called and how long it ran, as far as all have ended.

    Pairs would set off garbage collections while the entries are alive, and so bring a full one on.
    """
    spans: list[float] = []
    last = None
    for entry in entries:
        if not entry["retired"] and not entry.get("is_p2p"):  # The parts of a batch may never be.
            break
        # On nccl2, each part of a batch has the whole batch's duration.
        duration = entry.get("duration_ms")
        if duration is not None and (entry["pg_id"], duration) != last:
            spans += entry["time_created_ns"] / 1e9, duration / 1e3
        last = entry["pg_id"], duration
    return spans


def _status(document: Any) -> dict[int, Counters]:
    if not document["version"].startswith(_SCHEMA):
        raise ValueError(f"its schema is {document['version']}")
    return {
        int(pg_id): Counters(*(int(each[f"last_{word}_collective"]) for word in ("enqueued", "started", "completed")))
        for pg_id, each in document["pg_status"].items()
    }


def _entries(raw: bytes) -> list[Any]:
    entries: list[Any] = _load_without_collecting(raw)["entries"]
    missing = [name for entry in entries[-1:] for name in _ENTRY_FIELDS if name not in entry]
    if missing:
        raise ValueError(f"its entries have no {missing[0]}")
    return entries


def _load_without_collecting(raw: bytes) -> Any:
    """So many new objects would now and then set off a full garbage collection, which takes 0.1 s beside torch."""
    return without_collecting(partial(pickle.loads, raw))


@contextmanager
def _no_lazy_imports() -> Iterator[None]:
    """To name frames, torch asks for `torch._inductor`, which would load 900 modules and 130 MiB into the job."""
    namespace, thread = vars(sys.modules["torch"]), get_ident()
    lazily = namespace.get("__getattr__")
    if lazily is None:
        yield
        return

    def for_other_threads(name: str) -> object:
        if get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    namespace["__getattr__"] = for_other_threads
    try:
        yield
    finally:
        namespace["__getattr__"] = lazily
''',
    "released_gil": r'''"""Has PyTorch write out a whole ring while the rank's Python runs on.

Its binding holds the GIL for that, 5 to 10 ms for each thousand entries. The C++ function behind it needs no GIL unless
frames are asked for: PyTorch's own heartbeat monitor and control plane call it with none. Through ctypes, so can we.

Nothing is guessed. The function's exported name gives its arguments, and the string that it returns is opened and freed
by the C++ library's own functions. But ctypes cannot catch a C++ exception, so wherever one is not ruled out, or
anything else is unfamiliar, the binding is used.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType
from typing import Any

from .pristine import RLock
from .procfs import read_text
from .recorder import Dump

# PyTorch's own builds of the releases whose FlightRecorderDetail.hpp has been read. In them, `dump` throws only when
# memory is refused, and queries CUDA events under the recorder's lock. Read it again before adding a release.
_READ_RELEASES = re.compile(r"2\.(14|16)\.\d+\+(cpu|cu\d+)")
_STRING = "St7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
# By the binding's name, and whether it takes a backend's: the library, and the function in it.
_FUNCTIONS = {
    ("_dump_nccl_trace", False): ("libtorch_cuda.so", "_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"),
    ("_dump_fr_trace", False): ("libtorch_cpu.so", "_ZN4c10d13dump_fr_traceB5cxx11Ebbb"),
    ("_dump_fr_trace", True): ("libtorch_cpu.so", f"_ZN4c10d13dump_fr_traceEbbbRKN{_STRING}E"),
}
_Room = ctypes.c_uint64 * 8  # for a string object, which takes half of it
_NO_MEMORY_LIMIT = re.compile(r"^Max (?:data size|address space) +unlimited ", re.MULTILINE)
_STRICT_OVERCOMMIT = "2"
_FORK_WAITS = 5.0


def with_released_gil(binding: Any, backend: str | None = None) -> Dump:
    """The same dump as the binding's."""
    usual: Dump = binding if backend is None else partial(binding, backend=backend)
    if _is_familiar(binding):
        with suppress(AttributeError, KeyError, OSError):
            return _DirectDump(usual, *_FUNCTIONS[binding.__name__, backend is not None], backend)
    return usual


def _is_familiar(binding: object) -> bool:
    """Other processors pass the room for a returned string in another way."""
    is_read = _READ_RELEASES.fullmatch(str(sys.modules["torch"].__version__)) is not None
    return is_read and isinstance(binding, BuiltinFunctionType) and os.uname().machine == "x86_64"


def may_be_refused_memory(procfs: str = "/proc") -> bool:
    """Otherwise a shortage ends in the kernel's killing a process, and never in an exception."""
    try:
        is_strict = read_text(f"{procfs}/sys/vm/overcommit_memory").strip() == _STRICT_OVERCOMMIT
        return is_strict or len(_NO_MEMORY_LIMIT.findall(read_text(f"{procfs}/self/limits"))) != 2
    except OSError:
        return True


def _function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


class _DirectDump:
    def __init__(self, usual: Dump, library_name: str, function_name: str, backend: str | None) -> None:
        self._usual = usual
        path = os.path.join(sys.modules["torch"].__path__[0], "lib", library_name)
        # Only the first lets go of the GIL. The second also finds what that library is linked with.
        releasing, holding = ctypes.CDLL(path, os.RTLD_NOLOAD), ctypes.PyDLL(path, os.RTLD_NOLOAD)
        address, flag = ctypes.c_void_p, ctypes.c_bool
        self._data = _function(holding, f"_ZNK{_STRING}4dataEv", address, address)
        self._size = _function(holding, f"_ZNK{_STRING}4sizeEv", ctypes.c_size_t, address)
        self._destroy = _function(holding, f"_ZN{_STRING}D1Ev", None, address)
        self._names = [] if backend is None else [_Room()]
        self._dump = _function(releasing, function_name, None, address, flag, flag, flag, *[address] * len(self._names))
        if backend is not None:
            if may_be_refused_memory():
                raise OSError("making a string could throw")
            construct = _function(holding, f"_ZN{_STRING}C1EPKcRKS3_", None, address, ctypes.c_char_p, address)
            construct(self._names[0], backend.encode(), _Room())  # The last is an allocator, which has no state.
        self._running = _lock_that_a_fork_awaits()

    def __call__(self, entries: bool, frames: bool, only_unfinished: bool) -> bytes:
        is_whole_ring = entries and not frames and not only_unfinished
        if not is_whole_ring or may_be_refused_memory() or not self._running.acquire(timeout=1):
            return self._usual(entries, frames, only_unfinished)
        text = _Room()
        try:
            self._dump(text, True, False, False, *self._names)
        finally:
            self._running.release()
        try:
            return ctypes.string_at(self._data(text), self._size(text))
        finally:
            self._destroy(text)


def _lock_that_a_fork_awaits() -> Any:
    """A child that was forked in the middle of a dump would inherit PyTorch's locks, held for ever."""
    lock = RLock()

    def release() -> None:
        with suppress(RuntimeError):  # The fork did not get it.
            lock.release()

    os.register_at_fork(
        before=partial(lock.acquire, timeout=_FORK_WAITS), after_in_parent=release, after_in_child=release
    )
    return lock
''',
    "runner": r'''"""Starts the probe's thread when the job makes a process group, and sees to it at a fork and at exit.

A group has threads of its own, so a program that had none is never given one.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import functools
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

from .hooks import Hooks
from .naming import THREAD_NAME, name_thread
from .pristine import MAIN_THREAD, allocate_lock, get_ident, start_new_thread, switched_on
from .settings import Settings

if TYPE_CHECKING:
    from .loop import Loop

# `init_process_group` calls these helpers. Both return at once, so a wrapper shows in no stack or traceback.
HOOKS = ("_process_group_name", "_update_default_pg")


def quietly(action: Callable[[], object]) -> None:
    with suppress(Exception):
        action()


class Runner:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._settings = Settings()
        self._hooks = Hooks()
        self._main_thread = MAIN_THREAD
        self._loop: Loop | None = None
        self._may_start = allocate_lock()
        self._exiting = False

    def install(self) -> None:
        atexit.register(quietly, self._at_exit)
        os.register_at_fork(after_in_child=lambda: quietly(self._in_child))
        hooks = [name for name in HOOKS if hasattr(self._c10d, name)]
        for name in hooks:
            setattr(self._c10d, name, self._announcing(getattr(self._c10d, name)))
        if not hooks:
            self._start()

    def _announcing(self, helper: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(helper)
        def announce(*args: object, **options: object) -> object:
            quietly(self._start)
            return helper(*args, **options)

        return announce

    def _start(self) -> None:
        if switched_on() and not self._exiting:
            quietly(self._settings.apply)
            self._hooks.install()
            if self._may_start.acquire(blocking=False):
                # A bare thread is not listed by `threading`, and the interpreter does not wait for it.
                start_new_thread(quietly, (self._run,))

    def _run(self) -> None:
        # A signal delivered to this thread would not interrupt a system call of the main thread.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        # The daemon reads a new thread's name only twice, and on a crowded node the next import can take longer.
        name_thread(THREAD_NAME)
        from .loop import Loop

        self._loop = Loop(self._c10d, self._settings, self._main_thread, self._hooks)
        if not self._exiting:
            self._loop.run()

    def _in_child(self) -> None:
        loop, self._loop, self._main_thread = self._loop, None, get_ident()
        self._may_start = allocate_lock()
        # A rank's child is a DataLoader worker or the like. Any other child may yet become a rank.
        if self._c10d.is_initialized():
            self._may_start.acquire()
        if loop:
            loop.publisher.forget()

    def _at_exit(self) -> None:
        self._exiting = True
        if self._loop:
            self._loop.finish()
''',
    "sampler": r'''"""The probe's second thread, which follows the rank's pace and keeps its account.

Either goes on if the other fails, and hangs are still seen if both do.
"""

from __future__ import annotations

from .bookkeeper import Bookkeeper
from .host import OWN_THREADS
from .naming import name_thread
from .own_time import GOLDEN
from .pace import Pace
from .pristine import allocate_lock, get_ident, monotonic, sleep, time
from .wire import clean

# A look can fall in the middle of a group's creation or destruction, so one fault is not the end.
_MOST_FAULTS, _RETRY_AFTER = 3, 1.0
_ACCOUNT_ALONE_EVERY = 0.375 * GOLDEN  # out of step with any round step time


class Sampler:
    def __init__(self, pace: Pace, bookkeeper: Bookkeeper) -> None:
        self._pace, self._bookkeeper = pace, bookkeeper
        self.lock = allocate_lock()  # as the loop's
        self.stopped = False
        self._pace_faults = self._account_faults = 0  # in a row
        self._pace_retry_at = self._account_retry_at = 0.0

    def run(self) -> None:
        name_thread("nccl_pace")
        OWN_THREADS.add(get_ident())
        due = 0.0
        try:
            while not (self._pace.failure and self._bookkeeper.failure):
                sleep(max(due - monotonic(), 0.001))
                with self.lock:
                    if self.stopped:
                        return
                    now = monotonic()
                    due = self.turn(now, time() - now)
        finally:
            OWN_THREADS.discard(get_ident())

    def turn(self, now: float, wall_ahead: float) -> float:
        """Returns when the next is due."""
        due = self._follow_pace(now, wall_ahead)
        self._keep_account(due is not None, now, wall_ahead)
        return now + _ACCOUNT_ALONE_EVERY if due is None else due

    def _follow_pace(self, now: float, wall_ahead: float) -> float | None:
        """Returns when it wants its next look, or None if it has had none."""
        pace = self._pace
        if pace.failure or now < self._pace_retry_at:
            return None
        try:
            pace.wall_ahead = wall_ahead
            due = pace.look(now)
        except Exception as error:
            self._pace_faults, self._pace_retry_at = self._pace_faults + 1, now + _RETRY_AFTER
            if self._pace_faults == _MOST_FAULTS:
                pace.encoded, pace.failure = "null", _failure("its pace is not measured", error)
                # Only the pace could tell when the optimizer's steps go out of sight.
                self._bookkeeper.sees_steps = False
            return None
        self._pace_faults = 0
        return due

    def _keep_account(self, has_pace: bool, now: float, wall_ahead: float) -> None:
        bookkeeper, attempt = self._bookkeeper, self._pace.attempt
        if attempt is None or bookkeeper.failure or now < self._account_retry_at:
            return
        try:
            if has_pace and self._pace.sample:
                bookkeeper.note(attempt, self._pace.sample, now, wall_ahead)
            elif not has_pace or not attempt.world.is_current():
                bookkeeper.look(attempt, now, wall_ahead)
            else:
                return
        except Exception as error:
            self._account_faults, self._account_retry_at = self._account_faults + 1, now + _RETRY_AFTER
            if self._account_faults == _MOST_FAULTS:
                bookkeeper.failure = _failure("its time is not accounted for", error)
        else:
            self._account_faults = 0


def _failure(loss: str, error: Exception) -> str:
    return clean(f"{loss}, after {type(error).__name__}: {error}")
''',
    "settings": r'''"""PyTorch's settings that matter to the probe. They are read and set as a group is made, which is when torch does."""

from __future__ import annotations

import os
import sys

# Enough for the probe, where the recorder would otherwise be off.
RING_ENTRIES = 512
# Frames are named for the whole ring, about 3 ms for each thousand entries.
_MOST_WITH_FRAMES = 32_768
TIMING = "TORCH_NCCL_ENABLE_TIMING"
# "1" asks for timing. BY_RUN also says that `run --timing`, and not the job, has set PyTorch's variable.
TIMING_REQUEST, BY_RUN = "NCCL_EXPORTER_TIMING", "run"
OVERLAP_NOTE = (
    "timing stays off, because with CUDA_DEVICE_MAX_CONNECTIONS=1 it would stop compute and communication overlapping"
)


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in str(sys.modules["torch"].__version__).split(".")[:2])


def is_true(value: str) -> bool:
    return value.lower() in ("1", "y", "yes", "t", "true")


def torch_flag(name: str) -> bool:
    """As c10d's getCvarBool reads it: the name without `TORCH_` is the older one."""
    return is_true(os.environ.get(name, os.environ.get(name[len("TORCH_") :], "")))


def timing_costs_overlap() -> bool:
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


class Settings:
    def __init__(self) -> None:
        self.ring = 0
        self.blocking_wait = False
        self.timed = False
        self.records_cpp_frames = False  # Naming those runs addr2line, which can take minutes.
        self.note: str | None = None

    @property
    def can_name_frames(self) -> bool:
        return not self.records_cpp_frames and self.ring <= _MOST_WITH_FRAMES

    def apply(self) -> None:
        self.ring = self.ring or switch_recorder_on()
        self.blocking_wait = self.blocking_wait or torch_flag("TORCH_NCCL_BLOCKING_WAIT")
        self.records_cpp_frames |= torch_flag("TORCH_FR_CPP_STACK") or torch_flag("TORCH_NCCL_TRACE_CPP_STACK")
        request = os.environ.get(TIMING_REQUEST, "")
        wanted = request == BY_RUN or is_true(request)
        if wanted and not timing_costs_overlap():
            os.environ.setdefault(TIMING, os.environ.get("NCCL_ENABLE_TIMING", "1"))
        elif request == BY_RUN:
            os.environ.pop(TIMING, None)
        self.timed = self.timed or torch_flag(TIMING) or torch_flag("TORCH_NCCL_DESYNC_DEBUG")
        self.note = OVERLAP_NOTE if wanted and not self.timed and timing_costs_overlap() else None


def switch_recorder_on() -> int:
    """Returns how many entries the recorder keeps. A size that the job or PyTorch has chosen stays."""
    version = torch_version()
    # Releases that know the first name warn when they find the second.
    names = ["TORCH_FR_BUFFER_SIZE"] * (version >= (2, 8)) + ["TORCH_NCCL_TRACE_BUFFER_SIZE"]
    chosen = next((os.environ[name] for name in names if name in os.environ), "2000" if version >= (2, 11) else "0")
    if int(chosen) > 0:
        return int(chosen)
    os.environ[names[0]] = str(RING_ENTRIES)
    return RING_ENTRIES
''',
    "sockets": r'''"""Reads the counters of this process's TCP sockets. It opens none, and changes none."""

from __future__ import annotations

import ctypes
import os

from .traffic import TCP_INFO, Sockets

_TCP_INFO, _SO_COOKIE = (6, 11), (1, 57)  # level and option
_MOST_DESCRIPTORS = 4096


def own_sockets() -> Sockets:
    # The call never waits. Letting go of the GIL for each would take far longer than making it.
    getsockopt = ctypes.PyDLL(None).getsockopt
    value = ctypes.create_string_buffer(TCP_INFO.size)

    def has(descriptor: int, option: tuple[int, int], size: int) -> bool:
        length = ctypes.c_uint(size)
        return getsockopt(descriptor, *option, value, ctypes.byref(length)) == 0 and length.value == size

    sockets: Sockets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")[-_MOST_DESCRIPTORS:]):
        if has(descriptor, _TCP_INFO, TCP_INFO.size):
            counters = TCP_INFO.unpack(value.raw)
            if has(descriptor, _SO_COOKIE, 8):
                sockets[int.from_bytes(value.raw[:8], "little")] = counters
    return sockets
''',
    "steps": r'''"""Counts training steps, by PyTorch's global optimizer hook. It is the probe's only code in the training thread."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

from .pristine import monotonic

# An optimizer that steps this often while the leading one does not has taken over from it.
_TAKES_OVER_AFTER = 32
_MOST_FOLLOWERS = 4096


class Steps:
    """Several optimizers may step in one step, and DeepSpeed steps one for each part of a model. The first leads."""

    def __init__(self) -> None:
        self.ends: deque[tuple[int, float]] = deque(maxlen=512)  # each step's number, and when it ended
        self.leaders = 0  # When it rises, a step may have come to mean something else.
        self.count = 0
        self._leader: object = None
        self._followers: dict[object, int] = {}  # their steps since the leader's last

    def install(self) -> None:
        is_compiling, note = sys.modules["torch"].compiler.is_compiling, self.note

        # torch.compile traces this. It must read no global, since Dynamo would try to import this module by name.
        def after_step(optimizer: Any, args: object, options: object) -> None:
            if not is_compiling():
                note(optimizer)

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)

    def note(self, optimizer: Any) -> None:
        key = id(optimizer), _first_parameter(optimizer)
        if key != self._leader:
            steps = self._followers[key] = self._followers.get(key, 0) + 1
            if self._leader and steps < _TAKES_OVER_AFTER and len(self._followers) < _MOST_FOLLOWERS:
                return
            self._leader = key
            self.leaders += 1
        self._followers.clear()
        self.count += 1
        self.ends.append((self.count, monotonic()))


def _first_parameter(optimizer: Any) -> int:
    try:
        for group in optimizer.param_groups:
            if group["params"]:
                return id(group["params"][0])
    except Exception:
        return 0  # Whatever an optimizer keeps there, its step must not fail.
    return 0
''',
    "timings": r'''"""A sample of how long recent operations took."""

from __future__ import annotations

from typing import Callable, Iterable

from .entries import Entry
from .wire import MAX_TIMINGS, clean


def gpu_duration(entry: Entry) -> float | None:
    milliseconds = entry.fields.get("duration_ms")
    return None if milliseconds is None else float(milliseconds) / 1e3


class Timings:
    def __init__(self) -> None:
        self.batch = 0
        self._rows: list[list[object]] = []
        self._taken_at = 0.0
        self._read_until: dict[str, int] = {}  # by library, since each has a recorder of its own

    def add(self, entries: Iterable[Entry], method: str, measure: Callable[[Entry], float | None], now: float) -> None:
        """Each entry is taken once. `measure` gives its seconds, where they are known."""
        measured = [
            (entry.fields["record_id"], entry, seconds)
            for entry in entries
            if entry.fields["record_id"] > self._read_until.get(entry.library, -1)
            for seconds in [measure(entry)]
            if seconds is not None and 0 <= seconds < 1e6
        ]
        newest = sorted(measured, key=lambda row: row[0])[-MAX_TIMINGS:]
        if newest:
            self._read_until[newest[-1][1].library] = newest[-1][0]
            rows = [[clean(entry.op), entry.size_bytes, round(took, 6), method] for _, entry, took in newest]
            self._rows = [*(self._rows if now == self._taken_at else ()), *rows][-MAX_TIMINGS:]
            self._taken_at, self.batch = now, self.batch + 1

    def recent(self, now: float) -> list[list[object]]:
        return self._rows if now - self._taken_at < 5 else []
''',
    "traffic": r'''"""Bytes that a rank moves over TCP. /proc/PID/io leaves out `send` and `recv`, so sockets' counters are read."""

from __future__ import annotations

import struct
from typing import Dict, Tuple

# In the kernel's tcp_info: bytes acknowledged and received, and data segments in and out.
TCP_INFO = struct.Struct("=120xQQ16xII")
# Stores, keep-alives and heartbeats send a few small messages. A transfer fills its segments.
_LEAST_BYTES, _LEAST_SEGMENT = 4096, 512

Sockets = Dict[int, Tuple[int, ...]]  # the fields of TCP_INFO, by a number that is never reused


class Traffic:
    def __init__(self) -> None:
        self._sockets: Sockets | None = None
        self._total = 0

    def total(self, sockets: Sockets) -> int:
        """A running total of what moved in bulk between one look and the next."""
        for key, now in sockets.items() if self._sockets is not None else ():
            before = (self._sockets or {}).get(key, (0, 0, 0, 0))
            moved, segments = sum(now[:2]) - sum(before[:2]), sum(now[2:]) - sum(before[2:])
            if moved >= max(_LEAST_BYTES, _LEAST_SEGMENT * segments):
                self._total += moved
        self._sockets = sockets
        return self._total

    def forget(self) -> None:
        """What moves while nobody looks belongs to no pause."""
        self._sockets = None
''',
    "trainer": r'''"""Which thread runs the training loop. Under Ray Train, for one, it is not the main thread."""

from __future__ import annotations

import sys
from collections import Counter, deque
from types import FrameType
from typing import Iterator

from .frames import STANDARD_WAITS, TRAINING_FILES, likely_trainer

_TRAINING_CALLS = frozenset(
    ("backward", "zero_grad", "all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "barrier")
)
_LOOKS_KEPT = 32


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(64):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _trains(top: FrameType) -> bool:
    return not top.f_code.co_filename.endswith(STANDARD_WAITS) and any(
        frame.f_code.co_filename.endswith(TRAINING_FILES) or not _TRAINING_CALLS.isdisjoint(frame.f_code.co_names)
        for frame in outwards(top)
    )


class Trainer:
    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._looks: deque[list[int]] = deque(maxlen=_LOOKS_KEPT)
        self._turns = 0
        self.thread = main_thread

    def wants_a_look(self) -> bool:
        """Asked at each progress. The answer seldom changes, so the looks soon become rare."""
        self._turns += 1
        return self._turns <= _LOOKS_KEPT or self._turns % _LOOKS_KEPT == 0

    def note(self, tops: dict[int, FrameType]) -> None:
        self._looks.append([thread for thread, top in tops.items() if _trains(top)])
        self.choose(tops)

    def choose(self, tops: dict[int, FrameType]) -> None:
        """A side thread may use collectives too, so a main thread that was seen to train keeps the part."""
        seen = Counter(thread for look in self._looks for thread in look if thread in tops)
        if self._main_thread in seen:
            self.thread = self._main_thread
        elif seen:
            self.thread = seen.most_common(1)[0][0]
        else:
            threads = [self._main_thread, *(thread for thread in tops if thread != self._main_thread)]
            codes = [[frame.f_code for frame in outwards(tops.get(thread))] for thread in threads]
            self.thread = threads[likely_trainer([[(c.co_filename, c.co_name) for c in each] for each in codes])]

    def native_id(self) -> int | None:
        """The kernel's number for it, unless it is the main thread."""
        known = getattr(sys.modules.get("threading"), "_active", {}).get(self.thread)
        return getattr(known, "native_id", None) if self.thread != self._main_thread else None
''',
    "waits": r'''"""What a thread that stands still is waiting for, and how long it has waited there before. The daemon uses it too."""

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
''',
    "watchdogs": r'''"""Follows the threads that count nccl2's completions: one for each group, which makes a round once a second.

Such a thread has no name. Between rounds it rests on a condition variable, which lies in the same object as the
group's communicator. Memory is read through /proc, where a bad address is an error and never a crash.
"""

from __future__ import annotations

import os
import struct
from collections import deque
from contextlib import suppress
from typing import Collection

from .pristine import monotonic, time
from .procfs import TimedWait, read_text, timed_wait

# The communicator's address lies 440 bytes before the variable in PyTorch 2.15 and 2.16.
_WORDS_SEARCHED = 128
_LONGEST_REST = 2.0
# A round has ended this long after it was due, and what it found is taken to hold for this long.
ROUND_TAKES, _ROUND_HOLDS = 0.005, 0.05
_ROUNDS_KEPT = 8


def _read_words(process: str, address: int, count: int) -> tuple[int, ...]:
    descriptor = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        data = os.pread(descriptor, 8 * count, address)
    finally:
        os.close(descriptor)
    return struct.unpack(f"{count}q", data.ljust(8 * count, b"\0"))


class Watchdog:
    def __init__(self, process: str, wait: TimedWait) -> None:
        self._process, self._wait = process, wait
        self.due = 0.0  # when its next round begins, as last read
        self.watched_at = 0.0  # the last round that the probe's look came just after
        self._busy_rounds: deque[bool] = deque(maxlen=_ROUNDS_KEPT)
        self._overdue_since: float | None = None

    def _until_next_round(self) -> float | None:
        """In seconds. None if the round is long overdue, or the thread has gone."""
        try:
            seconds, nanoseconds = _read_words(self._process, self._wait.deadline_address, 2)
        except OSError:
            return None
        left = seconds + nanoseconds / 1e9 - (time() if self._wait.uses_wall_clock else monotonic())
        return left if abs(left) < _LONGEST_REST else None

    def look(self, is_busy: bool, now: float) -> None:
        """`is_busy` is what the counters say. That is true of the GPU only just after a round."""
        if now < self.due:
            return
        left = self._until_next_round()
        if left is None:
            self._overdue_since = self._overdue_since or now
            return
        if left > 0 and now - self.due < _ROUND_HOLDS:
            self._busy_rounds.append(is_busy)
            self.watched_at = now
        self.due, self._overdue_since = now + left, None

    def is_stuck(self, now: float) -> bool:
        """It is blocked, as in a driver that does not answer, or has ended."""
        return self._overdue_since is not None and now - self._overdue_since >= 1

    @property
    def busy_share(self) -> float:
        """Of the last rounds that were watched, those that left an operation unfinished."""
        return sum(self._busy_rounds) / max(len(self._busy_rounds), 1)


def find_watchdogs(communicators: Collection[int], process: str = "/proc/self") -> dict[int, Watchdog]:
    """By the communicator's address. One that is not at rest just now is missed."""
    nearest: dict[int, tuple[int, TimedWait]] = {}
    for thread in os.listdir(f"{process}/task"):
        with suppress(OSError):
            wait = timed_wait(read_text(f"{process}/task/{thread}/syscall"))
            if wait is None:
                continue
            before = _read_words(process, (wait.variable // 8 - _WORDS_SEARCHED) * 8, _WORDS_SEARCHED)
            for distance, word in enumerate(reversed(before)):
                if word in communicators:
                    nearest[word] = min((distance, wait), nearest.get(word, (distance, wait)))
                    break
    return {communicator: Watchdog(process, wait) for communicator, (_, wait) in nearest.items()}
''',
    "wire": r'''"""The record's framing. `nccl_exporter.events.probe` defines its fields."""

from __future__ import annotations

import binascii
import json
from typing import Any, Dict

Json = Dict[str, Any]

VERSION = 1
MAX_GROUPS = 128
MAX_PEERS = 16
MAX_TIMINGS = 256
MAX_NOTES = 8
MAX_PACE_BYTES = 128 * 1024
# Time is accounted for in slots of the wall clock, numbered from 1970.
SLOT_SECONDS, SLOTS_KEPT = 180, 6


def clean(text: object) -> str:
    """Short, and free of the lone surrogates that undecodable file names bring."""
    return str(text)[-500:].encode("utf-8", "replace").decode()


def encode(record: Json, pace: str = "null") -> bytes:
    """`pace` is JSON already, since it is large and seldom changes."""
    fields = json.dumps(record, separators=(",", ":"))
    body = (fields if pace == "null" else f'{fields[:-1]},"pace":{pace}}}').encode()
    return f"nccl-probe {VERSION} {len(body)} {binascii.crc32(body):08x}\n".encode() + body
''',
    "words": r'''"""The telling words on the line that a frame is at. A C call has no frame of its own, so only they tell what it is."""

from __future__ import annotations

import dis
from types import CodeType

from .frames import GET, POLLING, TELLING_WORDS
from .polling import is_in_polling_loop


def words_at(code: CodeType, offset: int) -> list[str]:
    """Those that the line has used up to that instruction."""
    line_starts = dict(dis.findlinestarts(code))
    words: list[str] = []
    name = attribute = ""
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        if instruction.offset in line_starts:
            words, attribute = [], ""
        name = instruction.opname
        if _loaded_name(instruction) in TELLING_WORDS:
            words.append(instruction.argval)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            attribute = instruction.argval
    if name in ("BEFORE_WITH", "SETUP_WITH"):
        return ["with"]
    if name.startswith("JUMP"):
        return ["loop"]
    if attribute == GET:
        words.append(GET)
    if "sleep" in words and is_in_polling_loop(code, offset):
        words.append(POLLING)
    return sorted(set(words))


def _loaded_name(instruction: dis.Instruction) -> object:
    return instruction.argval if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST" else None
''',
    "workers": r'''"""Whether the rank's DataLoader workers are at work. Slow ones are hidden while another rank's are slower still."""

from __future__ import annotations

import os
from contextlib import suppress

from .procfs import LOADER_WORKER, read_text

_POLL = {"x86_64": "7", "aarch64": "73"}.get(os.uname().machine)  # The second is ppoll.
_FOUND_AGAIN_AFTER, _MOST_CHILDREN = 15, 64


def is_idle(syscall: str) -> bool:
    """An idle worker polls its one queue for 5 s. ppoll has its timeout elsewhere, so there any length counts."""
    words = syscall.split()
    return words[:1] == [_POLL] and words[2] == "0x1" and (_POLL != "7" or 4900 < int(words[3], 16) <= 5000)


class Workers:
    def __init__(self) -> None:
        self._pids: list[str] = []
        self._looks = 0

    def is_next_busy(self) -> bool | None:
        """Each call looks at another. None if there is none to look at."""
        if self._looks % _FOUND_AGAIN_AFTER == 0:
            self._pids = _workers()
        self._looks += 1
        with suppress(OSError):
            if self._pids:
                return not is_idle(read_text(f"/proc/{self._pids[self._looks % len(self._pids)]}/syscall"))
        return None


def _workers() -> list[str]:
    """Those that the main thread has forked."""
    with suppress(OSError):
        children = read_text(f"/proc/self/task/{os.getpid()}/children").split()[:_MOST_CHILDREN]
        return [pid for pid in children if read_text(f"/proc/{pid}/comm").startswith(LOADER_WORKER)]
    return []
''',
    "world": r'''"""This rank's identity and process groups, from the tables of torch.distributed."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from .backends import Backend, Readers, backends_of, family_of
from .groups import Group, Place
from .reader import Reader, Trouble
from .wire import Json, clean

ENV_NAMES = (
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NCCL_EXPORTER_JOB",
    "NCCL_EXPORTER_PAGING",
    "NCCL_EXPORTER_STALL_AFTER",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "SLURM_JOB_ID",
    "SLURM_LOCALID",
    "TORCHELASTIC_RUN_ID",
    "WORLD_SIZE",
)
# Frameworks give these to groups that never communicate.
_PLACEHOLDERS = ("fake", "undefined")
_ENOUGH_TRANSFERS = 256


def basic_identity(c10d: Any) -> Json:
    """It needs only PyTorch's public names, which are the last to change."""
    return _identity(c10d.get_rank(), c10d.get_world_size(), getattr(c10d, "_default_pg_init_method", None))


def joining_identity(arguments: Json) -> Json | None:
    """From the arguments of `init_process_group`, once its rendezvous has given the rank its number."""
    rank, size = arguments["rank"], arguments["world_size"]
    if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
        return None
    return dict(_identity(rank, size, arguments["init_method"]), backend=family_of(str(arguments["backend"])))


def _identity(rank: int, world_size: int, init_method: object) -> Json:
    method = str(init_method)
    return {
        "rank": rank,
        "world_size": world_size,
        "env": {name: clean(os.environ[name]) for name in ENV_NAMES if name in os.environ},
        "rendezvous": clean(method.partition("?")[0]) if method.startswith(("tcp:", "file:")) else None,
        "ray": "ray._private.worker" in sys.modules and "RAY_RAYLET_PID" in os.environ,
        "torch": clean(sys.modules["torch"].__version__),
    }


class World:
    def __init__(self, c10d: Any, readers: Readers) -> None:
        self._c10d, self._readers = c10d, readers
        default = c10d.GroupMember.WORLD
        self._default = weakref.ref(default)
        self._default_name = c10d._world.pg_names[default]
        self._known: weakref.WeakKeyDictionary[Any, list[tuple[Reader[Any], Group]]] = weakref.WeakKeyDictionary()
        self.groups: list[Group] = []
        self.backend, self.main = self._choices(default)[0]  # the default group's backend, and its reader
        self._chosen: dict[Reader[Any] | Trouble, Backend] = {self.main: self.backend}
        self._polled = self.main.recorder.twin() if isinstance(self.main, Reader) else None
        self._transfers_noted = 0
        self.bound_gpu: int | None = getattr(getattr(default, "bound_device_id", None), "index", None)
        self.identity: Json = {
            **basic_identity(c10d),
            "backend": self.backend.family,
            "hides_starts": self.backend.family == "nccl" and not self.backend.is_old_nccl,
        }

    def _choices(self, group: Any) -> list[tuple[Backend, Reader[Any] | Trouble]]:
        """The main one first: NCCL, or else a GPU's backend if it can be read."""
        choices = [(each, self._readers.choose(group, each)) for each in backends_of(group, self._c10d._world)]
        return sorted(
            choices,
            key=lambda each: (each[0].family != "nccl", isinstance(each[1], Trouble), each[0].family == "gloo"),
        )

    @property
    def readers(self) -> list[Reader[Any]]:
        """Those that work, and have a group to follow."""
        return [each for each in self._chosen if isinstance(each, Reader) and each.groups and not each.trouble]

    def limit(self) -> Trouble | None:
        """Why the default group has no sequence numbers."""
        return _trouble_of(self.main)

    def side_troubles(self) -> list[Trouble]:
        """Why other groups have none. A gloo group beside the main backend seldom matters, unless gloo has changed."""
        found = {
            trouble
            for chosen, backend in self._chosen.items()
            for trouble in [_trouble_of(chosen)]
            if trouble
            and backend.name not in _PLACEHOLDERS
            and (backend.family, trouble.kind) != ("gloo", "old_pytorch")
        }
        return sorted(found - {self.limit()})

    def was_resized(self) -> bool:
        """Whether the default group has been given other members in place, since this was last asked."""
        rank, size = self._c10d.get_rank(), self._c10d.get_world_size()
        if (rank, size) == (self.identity["rank"], self.identity["world_size"]) or not 0 <= rank < size:
            return False
        self.identity.update(rank=rank, world_size=size)
        self._renumber()
        return True

    def _renumber(self) -> None:
        """After a shrink or a reconfiguration, torch's table still lists the default group's old ranks."""
        size = self.identity["world_size"]
        for _, group in self._known.get(self._default(), ()):
            if len(group.members) != size or size - 1 not in group.members:
                group.members = {rank: rank for rank in range(size)}

    @property
    def timeout(self) -> float | None:
        return next((group.timeout for _, group in self._known.get(self._default(), ())), None)

    def is_current(self) -> bool:
        default = self._default()
        return default is not None and default is self._c10d.GroupMember.WORLD

    def refresh(self) -> None:
        world = self._c10d._world
        followed: list[tuple[Reader[Any], Group]] = []
        for group, name in list(world.pg_names.items()):
            members = world.pg_group_ranks.get(group)
            if members and group not in self._known:
                self._known[group] = self._follow(group, name, members)
                self._renumber()
            followed += self._known.get(group, ())
        # While the world is being destroyed, its last groups stay.
        if self.is_current():
            self.groups = [group for reader, group in followed if not reader.trouble]
            for chosen in self._chosen:
                if isinstance(chosen, Reader):
                    chosen.groups = [group for reader, group in followed if reader is chosen]

    def _follow(self, group: Any, name: str, members: dict[int, int]) -> list[tuple[Reader[Any], Group]]:
        # Groups made by one split share a name, but no member.
        label = name if name == self._default_name else f"{name[:16]}@{min(members)}"
        choices, followed = self._choices(group), []
        for index, (backend, chosen) in enumerate(choices):
            self._chosen.setdefault(chosen, backend)
            if isinstance(chosen, Reader) and not chosen.trouble:
                # A group with two backends counts its collectives twice over, so the second gets a name of its own.
                own_label = f"{label}/{backend.name}" if index else label
                place = Place(group, self._c10d._world, backend.device, own_label, is_shared=len(choices) > 1)
                followed.append((chosen, chosen.new_group(place)))
        return followed

    def calls_begun(self) -> int:
        """Moves with every operation, gloo's sends and receives included. It means nothing across ranks."""
        total = 0
        for group in list(self._c10d._world.pg_names):
            with suppress(AttributeError, RuntimeError):
                total += group._get_sequence_number_for_group()
        return total

    def is_in_flight(self) -> bool:
        """Whether the main backend has an unfinished operation just now. For the sampler's thread."""
        if self._polled is None or self.limit():
            return False
        self._polled.poll()
        return any(each.queued > each.done for each in self._polled.status.values())

    def timed_spans(self) -> list[float]:
        return self.main.recorder.spans if isinstance(self.main, Reader) and self.main.is_nccl else []

    def knows_partners(self) -> bool:
        return self._transfers_noted >= _ENOUGH_TRANSFERS

    def note_transfer(self, call: Json | None) -> None:
        """Not every recorder has entries for them."""
        peer = self.pending_transfer(call)["peer"] if call else None
        if call and peer is not None:
            self._transfers_noted += 1
            for _, group in self._known.get(call["group"] or self._default(), ())[:1]:
                group.partners.add(peer)

    def pending_transfer(self, call: Json) -> Json:
        """From the arguments of a send or receive."""
        side = "dst" if call["op"] == "send" else "src"
        peer = call[side]
        if peer is None and call["group_" + side] is not None:
            members = self._c10d._world.pg_group_ranks.get(call["group"] or self._default(), {})
            peer = next((rank for rank, index in members.items() if index == call["group_" + side]), None)
        followed = self._known.get(call["group"] or self._default(), ())
        return {
            "op": call["op"],
            "peer": peer if isinstance(peer, int) and peer >= 0 else None,
            "one_way": True,
            "timeout": next((group.timeout for _, group in followed), None),
        }


def _trouble_of(chosen: Reader[Any] | Trouble) -> Trouble | None:
    return chosen if isinstance(chosen, Trouble) else chosen.trouble
''',
}
LOADED: "dict[str, Any]" = {}


def import_part(name: str, scope: "Any" = None, local: "Any" = None, names: "Any" = (), level: int = 0) -> "Any":
    """The parts import each other through this, so the job's `sys.modules` never holds them."""
    if not level:
        return builtins.__import__(name, scope, local, names)
    if name not in LOADED:
        module = type(sys)("nccl_probe." + name)
        vars(module)["__builtins__"] = BUILTINS
        exec(compile(SOURCES[name], "<nccl_probe." + name + ">", "exec"), vars(module))
        LOADED[name] = module
    return LOADED[name]


BUILTINS = dict(vars(builtins), __import__=import_part)


class ImportWatcher:
    """Sits on `sys.meta_path` and finds nothing. It acts at the first import after that of torch's groups."""

    started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        c10d = None if self.started else sys.modules.get("torch.distributed.distributed_c10d")
        if c10d and not getattr(c10d.__spec__, "_initializing", False):
            self.started = True
            try:
                import_part("runner", level=1).Runner(c10d).install()
            except Exception:
                return

    def invalidate_caches(self) -> None:
        return


def run_next_sitecustomize() -> None:
    """Import the sitecustomize that this file hides, so that it runs, and fails, just as it would have."""
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    # Only later folders, so that two copies of this file cannot call each other for ever.
    later = [folder for folder in folders[folders.index(here) :] if folder != here] if here in folders else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if (
        sys.version_info >= (3, 8)
        and "ImportWatcher" not in [type(finder).__name__ for finder in sys.meta_path]
        and import_part("pristine", level=1).switched_on()
    ):
        sys.meta_path.insert(0, ImportWatcher())
    run_next_sitecustomize()
