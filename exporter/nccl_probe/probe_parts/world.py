"""This rank's identity and process groups, from the tables of torch.distributed."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from .gloo import GlooGroup
from .groups import Group
from .nccl import NcclGroup, nccl_backend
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
_KINDS = {"nccl": NcclGroup, "gloo": GlooGroup}


class World:
    def __init__(self, c10d: Any, readable: list[str]) -> None:
        """`readable` names the backends whose recorders can be read."""
        self._c10d, self._readable = c10d, readable
        default = c10d.GroupMember.WORLD
        self._default = weakref.ref(default)
        self._default_name = c10d._world.pg_names[default]
        self._known: weakref.WeakKeyDictionary[Any, list[Group]] = weakref.WeakKeyDictionary()
        self.groups: list[Group] = []
        self.backend = self._backends(default)[0]
        self.unrecorded: set[str] = set()  # backends in use that have no recorder
        self.bound_gpu: int | None = getattr(getattr(default, "bound_device_id", None), "index", None)
        method = str(getattr(c10d, "_default_pg_init_method", ""))
        self.identity = {
            "rank": default.rank(),
            "world_size": default.size(),
            "env": {name: clean(os.environ[name]) for name in ENV_NAMES if name in os.environ},
            "rendezvous": clean(method.partition("?")[0]) if method.startswith(("tcp:", "file:")) else None,
            "ray": "ray._private.worker" in sys.modules and "RAY_RAYLET_PID" in os.environ,
            "backend": self.backend if self.backend in _KINDS else "other",
        }

    def _backends(self, group: Any) -> list[str]:
        """The main one first."""
        world = self._c10d._world
        config = f"{world.pg_map[group][0]},{getattr(world, 'pg_backend_config', {}).get(group, '')}"
        names = [name for name in _KINDS if name in config] or [clean(config.split(",")[0].rpartition(":")[2])]
        if names[0] == "nccl":
            # With TORCH_DIST_USE_NCCL2=1 another class goes by this name.
            kind = type(nccl_backend(group)).__name__
            names[0] = kind.lower().replace("processgroup", "")
        return names

    def is_current(self) -> bool:
        default = self._default()
        return default is not None and default is self._c10d.GroupMember.WORLD

    def refresh(self) -> None:
        world = self._c10d._world
        groups: list[Group] = []
        for group, name in list(world.pg_names.items()):
            members = world.pg_group_ranks.get(group)
            if members and group not in self._known:
                self._known[group] = self._follow(group, name, members)
            groups += self._known.get(group, ())
        # While the world is being destroyed, its last groups stay.
        if self.is_current():
            self.groups = groups

    def _follow(self, group: Any, name: str, members: dict[int, int]) -> list[Group]:
        # Groups made by one split share a name, but no member.
        label = name if name == self._default_name else f"{name[:16]}@{min(members)}"
        backends = self._backends(group)
        self.unrecorded.update(backend for backend in backends if backend not in _KINDS)
        # A group with two backends counts its collectives twice over, so the second gets a name of its own.
        return [
            _KINDS[backend](group, self._c10d._world, f"{label}/{backend}" if index else label)
            for index, backend in enumerate(backends)
            if backend in self._readable
        ]

    def calls_begun(self) -> int:
        """Moves with every operation, gloo's sends and receives included. It means nothing across ranks."""
        total = 0
        for group in list(self._c10d._world.pg_names):
            with suppress(AttributeError, RuntimeError):
                total += group._get_sequence_number_for_group()
        return total

    def pending_transfer(self, call: Json) -> Json:
        """From the arguments of a send or receive."""
        side = "dst" if call["op"] == "send" else "src"
        peer = call[side]
        if peer is None and call["group_" + side] is not None:
            members = self._c10d._world.pg_group_ranks.get(call["group"] or self._default(), {})
            peer = next((rank for rank, index in members.items() if index == call["group_" + side]), None)
        return {"op": call["op"], "peer": peer if isinstance(peer, int) and peer >= 0 else None}
