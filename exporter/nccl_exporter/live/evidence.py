"""What a probe's record says, in the terms of evidence."""

from collections.abc import Sequence

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.events.probe import Group, Pending, Stack
from nccl_exporter.live.stack_reading import main_thread_communicates
from nccl_exporter.parsers.frames import calling_line
from nccl_exporter.text import printable


def wait_of(pending: Pending) -> Wait:
    count, _, dtype = (pending.shape or "").partition(" ")
    # Wire format 1 allows a size in bytes, which cannot be compared with what their peers may give.
    has_shape = count.isascii() and count.isdigit() and len(count) < 20 and dtype not in ("", "bytes")
    return Wait(
        op="" if pending.op == "unknown" else op_label(pending.op),
        group=pending.group,
        seq=pending.seq,
        peers=pending.batch_peers if pending.peer is None else (pending.peer,),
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


def positions_of(groups: Sequence[Group], *, with_enqueued: bool) -> dict[str, Position]:
    return {
        each.name: Position((each.enqueued or 0) if with_enqueued else None, each.completed or 0) for each in groups
    }
