"""What a row of a pattern table is, and the shorthands that the tables are written in."""

import re
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

from nccl_exporter.events.logs import Cause, Exit, Fault, Milestone, Role, Severity, Stage, Trait
from nccl_exporter.parsers import prefixes
from nccl_exporter.parsers.patterns.context import Build, Context, Match, Where

# No pattern sees more of a line than this after its literal, so the cost of a hit is bounded.
MESSAGE_BYTES = 1024
_WARNING = re.compile(
    rb"(?<!NCCL )WARN|[Ww]arning\b|\bW\d{3,4} \d|\[W |\bDEBUG\b|[Rr]etrying|[Ss]kipping|[Ii]gnoring"
    rb"|\[I(?:\d{3,4} \d| \w{1,40}\.[ch]pp)|NCCL INFO (?:NET/\w{1,12} ?:? )?$"
    # PyTorch logs these errors as it catches them. One that it does not survive is raised again.
    rb"|Failed to (?:update state for entry|check the |signal dump)|atchdog caught exception|ignoring error"
    rb"|\btorch/(?:_dynamo|_inductor|_subclasses|_functorch|fx)/[\w/]{1,80}\.py:\d{1,6}\]"
)
_CARRIES_ON = re.compile(rb"[^\n]{0,160}?\b(?:[Rr]etrying|[Ss]kipping|[Ff]alling back|[Rr]educing (?:the )?batch)")
_SOURCE_CODE = re.compile(
    rb"(?:^|[:|\])] |\xe2\x94\x82)[\s\d]{0,40}(?:raise|if|elif|assert|except|print|logger\.\w{1,9}|#)[ (]"
)
_STEP_OF_A_RANK = re.compile(rb"\[rank\d{1,7}\]:.{0,400}(?:%\||it/s|s/it|\b[Ll]oss[:=]? {0,8}\d)")
_SIGNALS = {"HUP": 1, "INT": 2, "ILL": 4, "ABRT": 6, "BUS": 7, "FPE": 8, "KILL": 9, "SEGV": 11, "TERM": 15}


class Repeats(Enum):
    """What a message adds when it comes again. A flood is thinned by this."""

    NOTHING = auto()
    REPLACE = auto()  # newer values for the same speaker
    COUNT = auto()


class Rule:
    """`literal` goes into the prefilter; `then` must match right after it; `build` makes the event."""

    def __init__(
        self, literal: str, then: str, build: Build, *, is_fallback: bool = False, repeats: Repeats = Repeats.NOTHING
    ) -> None:
        self.literal = literal.encode()
        self.build = build
        self.is_fallback = is_fallback  # yields to any other rule that matches in the same message
        self.repeats = repeats
        self._then = then

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        return re.compile(self._then.encode())


def number(found: Match, name: str) -> int | None:
    text = found[name] if name in found.re.groupindex else None
    return None if text is None else int(text)


def rank_list(text: bytes) -> tuple[int, ...]:
    return tuple(int(rank) for rank in re.findall(rb"\d{1,7}", text))


@lru_cache(maxsize=256)
def is_warning(head: bytes) -> bool:
    return _WARNING.search(_own_part(head)) is not None


@lru_cache(maxsize=256)
def is_source_code(head: bytes) -> bool:
    """Tracebacks quote code, and code quotes the errors that it handles."""
    return _SOURCE_CODE.search(_own_part(head)) is not None


def _is_handled(found: Match, context: Context) -> bool:
    # A process outlives a thread's exception, but not a fault of the GPU or the network that the thread met.
    is_excused = context.excused and not context.in_thread
    return is_excused or is_warning(context.head) or bool(_CARRIES_ON.match(found.string, found.end(), found.endpos))


def _own_part(head: bytes) -> bytes:
    """Less what another rank wrote on the same line."""
    return head[max(0, head.rfind(b"[rank"), head.rfind(b"[E")) :]


def fault(
    literal: str,
    cause: Cause,
    role: Role,
    summary: str,
    *,
    then: str = "",
    severity: Severity = Severity.ERROR,
    from_trainer: bool = False,
    even_as_warning: bool = False,
    trait: Trait = Trait.NONE,
) -> Rule:
    """A message that reports a fault. `summary` may name the groups of `then`; `blames` and `clears` list ranks.

    An error that a program logs as a warning, or says that it works around, was handled, so it is only a hint.
    """

    def build(found: Match, context: Context) -> Fault | None:
        head = context.head
        if head and is_source_code(head):
            return None
        if role is Role.ORIGIN and _STEP_OF_A_RANK.match(_own_part(head)):
            context.where["rank"] = None  # Any rank may have written onto the end of that line.
        fields: dict[str, Any] = found.groupdict(b"")
        handled = severity is Severity.ERROR and not even_as_warning and _is_handled(found, context)
        group = prefixes.group(head) if context.where["rank"] is None and b"Rank " in head else None
        return Fault(
            group_rank=group.rank if group and not group.is_subgroup else None,
            cause=cause,
            role=role,
            severity=Severity.HINT if handled else severity,
            summary=summary.format_map({k: v.decode() for k, v in fields.items()}) if fields else summary,
            blames=rank_list(fields["blames"]) if "blames" in fields else (),
            clears=rank_list(fields["clears"]) if "clears" in fields else (),
            from_trainer=from_trainer,
            trait=trait,
            **context.where,
        )

    return Rule(literal, then, build)


def milestone(literal: str, stage: Stage, *, then: str = "") -> Rule:
    """A sign of life. `then` may capture `world_size`, `rank` and `pid`."""

    def build(found: Match, context: Context) -> Milestone:
        where = _with_ranks(found, context.where)
        return Milestone(stage=stage, world_size=number(found, "world_size"), pid=number(found, "pid"), **where)

    return Rule(literal, then, build)


def exited(literal: str, then: str = "", *, code: int | None = None) -> Rule:
    """A worker's end. `then` captures `code` or `signal` (a number or a name), and `rank`, `local_rank` or `pid`."""

    def build(found: Match, context: Context) -> Exit | None:
        status = code if code is not None else number(found, "code")
        if status is None:
            signal = found["signal"].decode()
            status = -int(signal) if signal.isdigit() else -_SIGNALS.get(signal, 0)
        # The prefix of a launcher's line says nothing of the worker that it reports on.
        context.where["rank"] = context.where["local_rank"] = None
        return Exit(code=status, pid=number(found, "pid"), **_with_ranks(found, context.where)) if status else None

    return Rule(literal, then, build)


def _with_ranks(found: Match, where: Where) -> Where:
    if (rank := number(found, "rank")) is not None:
        where["rank"] = rank
    if (local_rank := number(found, "local_rank")) is not None:
        where["local_rank"] = local_rank
    return where
