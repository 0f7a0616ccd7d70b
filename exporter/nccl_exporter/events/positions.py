"""Where a rank stands and what it waits in, in the same terms whether a probe, a dump or a log told it."""

from msgspec import Struct

# Operations that no member can finish before every member has joined.
SYNCHRONISING_OPS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
WORLD = "0"

Collective = tuple[str, int]  # a group, and a number in it


class Position(Struct, frozen=True, gc=False):
    """A rank's place in one process group. Every member numbers the group's collectives alike, from 1."""

    enqueued: int | None = None
    completed: int | None = None


class Wait(Struct, frozen=True, kw_only=True, gc=False):
    """An unfinished operation: a collective (`group` and `seq`), or a send, a receive or a batch of them (`peers`)."""

    op: str = ""  # as `collectives.op_label` spells it; empty where it is not known
    group: str | None = None  # the same on all members, and different between groups
    group_title: str = ""  # PyTorch's description of the group, and its members
    seq: int | None = None
    peers: tuple[int, ...] = ()  # global ranks. Of several, some may have done their part.
    one_way: bool = False  # it is a single send or receive, and no batch that may hold both
    # These two are given only where every member must pass the same.
    elements: int | None = None
    dtype: str | None = None
    timeout: float | None = None
    started: bool | None = None  # on the GPU; known only with timing
    order: int | None = None  # its place among its rank's calls in all groups
    line: str = ""  # of the job's code, where the call was made

    @property
    def is_visible(self) -> bool:
        """Whether it tells whom the rank waits for."""
        return self.seq is not None or bool(self.peers)

    @property
    def call(self) -> str:
        return f"{self.op} ({self.shape})" if self.shape else self.op

    @property
    def shape(self) -> str:
        return "" if self.elements is None else f"{self.elements} {self.dtype or 'elements'}"


def group_key(name: str, first_member: int | None) -> str:
    """Groups that were split from one parent can share a name, but never a member."""
    return name if name == WORLD or first_member is None else f"{name}@{first_member}"
