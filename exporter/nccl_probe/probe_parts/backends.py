"""Chooses the reader for each backend of a group, by what the process offers."""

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
