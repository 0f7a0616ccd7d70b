"""What the probe asks of a recorder, whichever kind it is."""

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
