"""Which changes of a port or a GPU are breakdowns, and when they are dated."""

import pytest

from nccl_exporter.events.base import Instant
from nccl_exporter.events.gpus import GpuReading, GpusRead, XidReported
from nccl_exporter.events.hardware import PortReading, PortsRead
from nccl_exporter.events.xids import xid_severity
from nccl_exporter.state.gpus import GpuState
from nccl_exporter.state.ports import PortState

GIB = 2**30


def port(moved, is_active=True, **errors):
    counts = {"link_downed": 3, "local_link_integrity_errors": 3} | errors
    return PortReading(device="mlx5_0", port="1", is_active=is_active, received_bytes=moved, fatal_errors=counts)


def after(*readings):
    """One reading each 10 s; None is a poll that did not list the port."""
    state = PortState(Instant(0, 0))
    for index, reading in enumerate(readings):
        state.apply(PortsRead((reading,) if reading else ()), Instant(10.0 * index, 10.0 * index))
    return [(each.what, each.at) for each in state.breakdowns()]


@pytest.mark.parametrize(
    ("last", "what"),
    [
        (port(GIB, False), "went down"),
        (port(GIB, link_downed=4), "went down"),
        (None, "went down"),
        (port(GIB, local_link_integrity_errors=4), "counted local_link_integrity_errors"),
    ],
)
def test_a_port_in_use_breaks_down_once(last, what):
    assert after(port(0), port(GIB), last, last) == [(what, 20)]


def test_an_idle_port_an_old_count_and_a_cleared_counter_are_no_breakdown():
    assert after(port(GIB), port(GIB + 4000), port(GIB + 8000, False, link_downed=4)) == []
    assert after(port(0), *[port(GIB)] * 32, port(GIB, False)) == []
    assert after(port(0, False), port(GIB), port(2 * GIB), port(0, link_downed=0)) == []


def test_a_change_after_a_gap_in_the_readings_has_no_date():
    state = PortState(Instant(0, 0))
    for at, reading in ((0, port(0)), (10, port(GIB)), (100, port(2 * GIB, link_downed=4))):
        state.apply(PortsRead((reading,)), Instant(at, at))
    assert list(state.breakdowns()) == []


def test_a_critical_xid_is_dated_by_the_first_of_its_run():
    state = GpuState()
    for xid, at in ((119, 1000), (119, 2000), (31, 2010), (119, 2045), (119, 2090)):
        state.apply(
            XidReported(reporter="kernel", xid=xid, severity=xid_severity(xid), time=at, uuid="a"), Instant(0, 0)
        )
    assert [(each.what, each.at) for each in state.breakdowns()] == [("reported Xid 119", 2000)]


def test_a_call_for_a_reset_counts_when_it_is_seen_to_begin():
    state = GpuState()
    for at, action in enumerate(("none", "reset", "reset")):
        gpus = (
            GpuReading(index=0, uuid="a", recovery_action=action),
            GpuReading(index=1, uuid="b", recovery_action="reset"),
        )
        state.apply(GpusRead(gpus), Instant(at, at))
    assert [(each.device, each.at) for each in state.breakdowns()] == [("GPU 0", 1)]


def test_repeats_neither_renew_a_breakdown_nor_push_it_out():
    assert after(port(0), *(port(n * GIB, local_link_integrity_errors=3 + n) for n in range(1, 200))) == [
        ("counted local_link_integrity_errors", 10)
    ]
    assert after(port(0), *(port(n * GIB, link_downed=3 + n) for n in range(1, 200))) == [("went down", 10)]
    assert after(port(0), *[port(GIB, link_downed=4)] * 4, port(GIB, link_downed=5)) == [
        ("went down", 10),
        ("went down", 50),
    ]


def test_a_port_that_falls_with_no_counters_or_cannot_be_read_is_no_breakdown_and_clears_no_other_node():
    bare = PortReading(device="mlx5_0", port="1", is_active=True)
    fallen = PortsRead((PortReading(device="mlx5_0", port="1", is_active=False),))
    for first, second, last in (bare, bare, fallen), (port(0), port(GIB), PortsRead((), frozenset({"mlx5_0"}))):
        state = PortState(Instant(0, 0))
        for at, read in enumerate((PortsRead((first,)), PortsRead((second,)), last)):
            assert state.watched_since == 0
            state.apply(read, Instant(at, at))
        assert (list(state.breakdowns()), state.watched_since) == ([], 2)
