"""One backend of one process group, and where the rank stands in it."""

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
