"""The ranks that a job's logs name, and how their local and group numbers relate to the global ones."""

from collections.abc import Iterable, Set
from itertools import islice

from nccl_exporter.events.logs import LogEvent, SeqNums, Timeout
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.state.episodes import Sighting

_RANKS_PER_NODE = 8


class LoggedRanks:
    def __init__(self) -> None:
        self.last_lines: dict[int, int] = {}  # by rank, in the order of their first lines: the `order` of the last
        self.done: dict[int, Sighting] = {}
        self.world_size: int | None = None
        self.has_subgroups = False  # some line gave a group rank that is not its global rank
        self._world_of_run: int | None = None
        self._first_ranks: dict[str, int | None] = {}  # each launcher's; None where a file mixes several nodes
        self._forgot_before = 0

    def __len__(self) -> int:
        return len(self.last_lines) + len(self.done)

    def note_first_rank(self, launcher: str, first: int) -> None:
        if self._first_ranks.setdefault(launcher, first) != first or first < 0:
            self._first_ranks[launcher] = None

    def note_world_size(self, size: int) -> None:
        if size <= RANKS_PER_JOB:
            self.world_size = max(size, self.world_size or 0)
            self._world_of_run = max(size, self._world_of_run or 0)

    def begin_run(self) -> None:
        self._world_of_run = None

    def forget_before(self, start: int) -> None:
        """An earlier run may have had more ranks, and those would seem to be silent now."""
        if self._forgot_before != start:
            self.last_lines = {rank: order for rank, order in self.last_lines.items() if order >= start}
            self.done = {rank: seen for rank, seen in self.done.items() if seen.order >= start}
            self.world_size, self._forgot_before = self._world_of_run, start

    def cut(self, keep: int, in_sight: Set[int]) -> set[int]:
        """Returns the ranks that are kept."""
        kept = {*islice(self.last_lines, keep), *in_sight}
        self.last_lines = {rank: order for rank, order in self.last_lines.items() if rank in kept}
        self.done = {rank: seen for rank, seen in self.done.items() if rank in kept}
        return kept

    def first_ranks(self) -> Iterable[int]:
        return (first for first in self._first_ranks.values() if first is not None)

    def by_launcher(self, local_rank: int, launcher: str) -> int | None:
        """The global rank, where this launcher's own lines have shown how the two relate."""
        first = self._first_ranks.get(launcher)
        return None if first is None else first + local_rank

    def rank_of(self, event: LogEvent, launcher: str, *, whole_job: bool = False) -> int | None:
        if event.rank is not None or event.local_rank is None:
            return event.rank
        if launcher in self._first_ranks:
            return self.by_launcher(event.local_rank, launcher)
        return event.local_rank if (whole_job or 0 in self.last_lines) and self._may_be_one_node() else None

    def learn_rank_of(self, event: Timeout | SeqNums, launcher: str, order: int) -> int | None:
        """Before 2.2 a line has only its group rank, which is global unless something says otherwise."""
        if event.rank is not None:
            if event.group_rank != event.rank and event.group_rank is not None:
                self.has_subgroups = True
            return event.rank
        if event.group_rank is None:
            return self.rank_of(event, launcher)
        if event.in_subgroup or event.group_rank >= RANKS_PER_JOB or (self.has_subgroups and event.group != "0"):
            return None
        self.last_lines[event.group_rank] = order
        return event.group_rank

    def _may_be_one_node(self) -> bool:
        return (
            max(len(self.last_lines), self.world_size or 0) <= _RANKS_PER_NODE
            and all(rank < _RANKS_PER_NODE for rank in self.last_lines)
            and all(first == 0 for first in self._first_ranks.values())
        )
