"""What a probe's record says, in the terms of evidence."""

from collections.abc import Sequence

from msgspec.structs import replace

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.events.probe import Group, Pending, Stack
from nccl_exporter.live.stack_reading import main_thread_communicates
from nccl_exporter.parsers.frames import calling_line, user_frame
from nccl_exporter.text import printable
from nccl_probe.probe_parts.frames import COMMUNICATION_FILES
from nccl_probe.probe_parts.waits import FED_OPS


def waits_of(pending: Sequence[Pending], stack: Stack | None) -> tuple[Wait, ...]:
    waits = tuple(map(_wait_of, pending))
    # Gloo's calls are recorded with no frames, but the host is still in them.
    if len(waits) == 1 and waits[0].order is None and waits[0].op and stack and main_thread_communicates(stack):
        return (replace(waits[0], line=waits[0].line or user_frame(stack.frames)),)
    return waits


def _wait_of(pending: Pending) -> Wait:
    count, _, dtype = (pending.shape or "").partition(" ")
    # Wire format 1 allows a size in bytes, which cannot be compared with what their peers may give.
    has_shape = count.isascii() and count.isdigit() and len(count) < 20 and dtype not in ("", "bytes")
    return Wait(
        op="" if pending.op == "unknown" else op_label(pending.op),
        group=pending.group,
        group_title=printable(pending.group_title, 120),
        seq=pending.seq,
        peers=pending.batch_peers if pending.peer is None else (pending.peer,),
        one_way=pending.one_way,
        elements=int(count) if has_shape else None,
        dtype=printable(dtype, 20) if has_shape else None,
        timeout=pending.timeout,
        started=pending.started,
        order=pending.order,
        line=calling_line(pending.frames),
    )


def is_held_up(waits: Sequence[Wait], stack: Stack | None) -> bool:
    """Whether the rank's next calls come only after these waits: they hold up its GPU's queue or its main thread."""
    if any(wait.order is not None for wait in waits):
        return True
    return bool(waits) and stack is not None and main_thread_communicates(stack)


def waits_to_be_fed(waits: Sequence[Wait], stack: Stack | None) -> bool:
    """By its earliest call, or by its stack where no recorder tells."""
    is_ordered = all(wait.order is not None for wait in waits)
    earliest = sorted(waits, key=lambda wait: wait.order or 0)[:1] if is_ordered else waits
    if ops := {wait.op for wait in earliest if wait.op}:
        return ops.issubset(FED_OPS)
    top = stack.frames[0] if stack and stack.frames else None
    return top is not None and top.file.endswith(COMMUNICATION_FILES) and top.function in FED_OPS


def positions_of(groups: Sequence[Group], *, with_enqueued: bool) -> dict[str, Position]:
    return {
        each.name: Position((each.enqueued or 0) if with_enqueued else None, each.completed or 0) for each in groups
    }
