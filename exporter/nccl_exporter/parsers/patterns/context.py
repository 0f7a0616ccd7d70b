"""What a rule may know besides its match, and what the lines before a message add to its event."""

import re
from collections.abc import Callable
from typing import TypedDict

from msgspec.structs import replace

from nccl_exporter.events.logs import Cause, Clock, Fault, LogEvent, Role, Severity, Timeout
from nccl_exporter.parsers.quotations import is_quoted
from nccl_exporter.parsers.remedies import frames_in

Match = re.Match[bytes]

_MOST_RELAYS = 1024
# Between PyTorch's prefix and an error of the same rank stand only a logger's fields, or the exception's name.
_PREFIX_OF_OTHER_TEXT = re.compile(rb"\[rank\d{1,7}\]:(?! [\w.]{0,200}(?:Error: |Exception: |$)|\[[EF][ \d])")


class Where(TypedDict):
    """The fields that every event has."""

    line: int
    time: float | None
    clock: Clock
    rank: int | None
    local_rank: int | None
    reprint: bool
    labelled: bool


class Context:
    """One lives as long as its file, so a rule can leave word for later."""

    __slots__ = (
        "_text_before",
        "checkpoint_failed_on",
        "excused",
        "head",
        "in_collective",
        "in_thread",
        "in_traceback",
        "is_past_the_workers",
        "keeps_details",
        "last_was_excused",
        "on_warning",
        "quoted",
        "reached_top",
        "record",
        "relays",
        "where",
    )

    where: Where
    head: bytes  # the text before the literal, back to the previous record or the start of the line

    def __init__(self, text_before: Callable[[int], bytes]) -> None:
        self._text_before = text_before
        self.keeps_details = False  # the rest of a fault's line, and its frames, which only a report shows
        self.on_warning = False  # the excuse is only a warning on the line above the traceback
        self.in_traceback = self.reached_top = False
        self.in_thread = False
        self.in_collective = False  # the traceback passes through a call that depends on other ranks
        self.excused = self.last_was_excused = False  # an exception that was announced as harmless
        self.is_past_the_workers = False  # a launcher whose workers have ended is logging its trouble with the store
        self.record: tuple[int, int] | None = None  # rank and local rank of the current row in torchrun's table
        # Rank, local rank and whether it is a reprint, for an exception that will come with no prefix.
        self.quoted: tuple[int | None, int | None, bool] | None = None
        # For each printer of another's traceback, whose that is, where the log says so.
        self.relays: dict[int | None, tuple[int, ...]] = {}
        self.checkpoint_failed_on: tuple[int, ...] = ()

    def line_before(self, at: int) -> bytes:
        lines = (self._text_before(at) + b".").splitlines()
        return lines[-2] if len(lines) > 1 else b""

    def relay(self, owners: tuple[int, ...]) -> None:
        """The error that this printer shows next is not its own."""
        if len(self.relays) >= _MOST_RELAYS:
            del self.relays[next(iter(self.relays))]
        self.relays[self.where["rank"]] = owners

    def apply(self, build: "Build", found: Match) -> LogEvent | None:
        where = self.where
        is_inherited = False
        if self.quoted and where["rank"] is None:
            where["rank"], where["local_rank"], where["reprint"] = self.quoted
            is_inherited = not where["reprint"]
        event = build(found, self)
        if type(event) is Timeout:
            if is_quoted(self.head, may_be_logged=event.group_rank is None):
                event = replace(event, is_quoted=True)
            self.end_traceback()
        elif self.is_past_the_workers and _may_be_of_a_leaving_launcher(event):
            if isinstance(event, Fault) and event.cause is not Cause.UNKNOWN:
                self.end_traceback()
            return None
        elif isinstance(event, Fault) and event.cause is not Cause.UNKNOWN:
            if event.role is Role.ORIGIN:
                event = self._with_owner(event, is_inherited)
            if self.keeps_details:
                event = self._with_details(event, found)
            self.end_traceback()
        return event

    def end_traceback(self) -> None:
        self.last_was_excused = self.excused
        self.in_traceback = self.in_collective = self.in_thread = self.excused = self.reached_top = False
        self.quoted = None

    def _with_owner(self, fault: Fault, is_inherited: bool) -> Fault:
        if fault.rank in self.relays:
            owners = self.relays[fault.rank]
            return replace(
                fault, rank=None, local_rank=None, blames=owners, role=fault.role if owners else Role.WITNESS
            )
        if fault.rank is not None and (is_inherited or _PREFIX_OF_OTHER_TEXT.match(self.head)):
            return replace(fault, is_rank_guessed=True)
        return fault

    def _with_details(self, fault: Fault, found: Match) -> Fault:
        rest = found.string[found.start() : found.endpos].decode(errors="replace").strip()
        frames = frames_in(self._text_before(found.start()))
        return replace(fault, rest=rest, frames=frames)


def _may_be_of_a_leaving_launcher(event: LogEvent | None) -> bool:
    if not isinstance(event, Fault) or event.rank is not None or event.local_rank is not None:
        return False
    return event.severity is not Severity.FATAL and event.cause in (Cause.RENDEZVOUS_FAILURE, Cause.UNKNOWN)


Build = Callable[[Match, Context], LogEvent | None]
