"""Reads one line of the NCCL Inspector plugin's JSON output (NCCL 2.28.3 and later)."""

from typing import Annotated

import msgspec

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.logs import Clock, CollectiveTimed

_BY_GPU = "kernel_gpu"
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e17)]


class _Collective(msgspec.Struct):
    coll: str
    coll_msg_size_bytes: _Size
    coll_exec_time_us: _Amount
    coll_busbw_gbs: _Amount | None = None
    coll_timing_source: str = _BY_GPU


class _PointToPoint(msgspec.Struct):
    p2p: str
    p2p_msg_size_bytes: _Size
    p2p_exec_time_us: _Amount
    p2p_busbw_gbs: _Amount | None = None
    p2p_timing_source: str = _BY_GPU


class _Metadata(msgspec.Struct):
    dump_timestamp_us: _Amount | None = None


class _Record(msgspec.Struct):
    metadata: _Metadata
    coll_perf: _Collective | None = None
    p2p_perf: _PointToPoint | None = None


_decode = msgspec.json.Decoder(_Record).decode


def parse_inspector_line(text: bytes, line: int = 0) -> CollectiveTimed | None:
    """None for anything but an operation that the GPU timed. A record's rank is its communicator's, and left out."""
    try:
        record = _decode(text)
    except (ValueError, RecursionError):
        return None
    timed = record.coll_perf or record.p2p_perf
    if timed is None:
        return None
    op, size, microseconds, gigabytes_per_second, timed_by = msgspec.structs.astuple(timed)
    if timed_by != _BY_GPU:
        return None
    written = record.metadata.dump_timestamp_us
    return CollectiveTimed(
        line=line,
        time=written / 1e6 if written else None,
        clock=Clock.ZONED if written else Clock.NONE,
        op=op_label(op[:64]),
        size_bytes=size,
        seconds=microseconds / 1e6,
        bus_bytes_per_second=None if gigabytes_per_second is None else gigabytes_per_second * 1e9,
    )
