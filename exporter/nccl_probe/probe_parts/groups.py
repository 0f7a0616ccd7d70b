"""One backend of one process group, and where the rank stands in it."""

from __future__ import annotations

import weakref
from typing import Any

from .entries import Operation
from .recorder import Counters
from .wire import MAX_PEERS, Json, clean


class Group:
    """It does not keep torch's group alive, which would keep that group's threads alive."""

    def __init__(self, group: Any, tables: Any, label: str) -> None:
        """`tables` is torch's `_world`."""
        self.torch_group, self._tables = weakref.ref(group), tables
        self.name: str = tables.pg_names[group]
        self.label = clean(label)
        self.members: dict[int, int] = tables.pg_group_ranks[group]  # global rank to rank in the group
        self.counters = Counters()
        self.enqueued: int | None = None
        self.completed: int | None = None
        self.mixed = False  # it has sent or received too, so the counters are not its collectives' numbers
        self.used_at = 0.0

    @property
    def is_destroyed(self) -> bool:
        return self.torch_group() not in self._tables.pg_names

    def describe(self) -> Json:
        numbers = {"enqueued": self.enqueued, "completed": self.completed}
        return {"name": self.label, "torch_name": clean(self.name), "size": len(self.members), **numbers}

    def global_rank(self, group_rank: int) -> int | None:
        return next((rank for rank, index in self.members.items() if index == group_rank), None)

    def pending(self, operation: Operation) -> Json:
        pending: Json = {"op": clean(operation.op), "timeout": operation.last.timeout}
        if self.counters.started >= 0:
            pending["started"] = operation.last.has_started
        if not operation.is_transfer:
            shape, pending["order"] = operation.last.shape, operation.last.order
            return dict(pending, group=self.label, seq=operation.number, shape=shape and f"{shape[0]} {shape[1]}")
        peers = [peer for peer in map(self.global_rank, operation.peers[:MAX_PEERS]) if peer is not None]
        return dict(pending, peer=peers[0]) if len(peers) == 1 else dict(pending, batch_peers=peers)
