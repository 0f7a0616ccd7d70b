"""This rank's identity and process groups, from the tables of torch.distributed."""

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
