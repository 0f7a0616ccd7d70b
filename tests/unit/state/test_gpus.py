import pytest
from hypothesis import given
from hypothesis import strategies as st

from nccl_exporter import limits
from nccl_exporter.events.base import Instant
from nccl_exporter.events.gpus import GpuReading, GpusRead, KernelLogOpened, OomKilled, XidReported
from nccl_exporter.events.xids import XidSeverity, xid_severity
from nccl_exporter.state.gpus import GpuState
from tests.support.gpu_sources import series, value

XIDS, LAST_XID = "nccl_gpu_xid_errors_total", "nccl_gpu_last_xid_timestamp_seconds"


def gpu(index, **fields):
    return GpuReading(**{"index": index, "uuid": f"GPU-{index}", "pci_bus_id": f"0000:0{index}:00", **fields})


def xid(reporter, time, code=79, on=0, message=""):
    severity = xid_severity(code, message)
    return XidReported(reporter=reporter, xid=code, severity=severity, time=time, pci_bus_id=f"0000:0{on}:00")


def after(*events):
    state = GpuState()
    for event in events:
        state.view()
        state.apply(GpusRead(tuple(event)) if isinstance(event, list) else event, Instant(0, 10_000))
    return state.view()


def test_an_unknown_reading_is_absent():
    view = after([gpu(0, utilization=0.0)])
    assert value(view, "nccl_gpu_utilization_ratio") == 0
    assert value(view, "nccl_gpu_power_watts") is None
    assert value(view, "nccl_gpu_nvlinks_down") is None


@pytest.mark.parametrize(
    ("fields", "troubles"),
    [
        ({"ecc_errors": {"correctable": 900, "uncorrectable": 0}, "row_remap_failed": False}, []),
        ({"throttled": {"power_cap": True, "hw_slowdown": True, "hw_thermal": False}}, []),
        ({"lost": True}, [("lost", "", 1)]),
        ({"ecc_errors": {"uncorrectable": 2}}, [("uncorrectable_ecc", "", 2)]),
        ({"row_remap_failed": True}, [("row_remap_failed", "", 1)]),
        ({"throttled": {"power_brake": True}}, [("throttled", "power_brake", 1)]),
        ({"nvlinks_up": 16}, [("nvlinks_down", "", 2)]),
    ],
)
def test_only_what_deserves_a_warning_is_a_trouble(fields, troubles):
    view = after([gpu(0, nvlinks_up=18)], [gpu(0, **{"nvlinks_up": 18, **fields})])
    found = series(view, "nccl_gpu_trouble")
    assert [(labels["kind"], labels.get("reason", ""), count) for labels, count in found] == troubles


def test_no_reading_outlives_nvml_but_xids_do():
    view = after([gpu(0)], xid("nvml", 5), [])
    assert view.readings == ()
    assert value(view, XIDS, gpu="0", uuid="GPU-0") == 1


@pytest.mark.parametrize(
    "later",
    [[gpu(0), GpuReading(index=1, uuid="", lost=True), gpu(2)], [gpu(0), gpu(1, uuid="GPU-2")]],
    ids=["listed with no uuid", "left out, so indexes shift"],
)
def test_a_gpu_lost_across_a_reader_restart_keeps_its_uuid(later):
    view = after([gpu(0), gpu(1), gpu(2)], [], later)
    assert {labels["uuid"]: lost for labels, lost in series(view, "nccl_gpu_lost")} == {
        "GPU-0": 0,
        "GPU-1": 1,
        "GPU-2": 0,
    }


def test_a_gpu_that_comes_back_is_not_lost():
    assert value(after([gpu(0), gpu(1)], [gpu(0)], [gpu(0), gpu(1)]), "nccl_gpu_lost", gpu="1") == 0


@pytest.mark.parametrize(
    ("polls", "down"),
    [
        ([[18, 18], [18, 16]], [0, 2]),
        ([[18, 18], [0, 18]], [18, 0]),
        ([[18, 18], [18, 16], [18, 18]], [0, 0]),
        ([[18, 18, 17, 18]], [0, 0, 1, 0]),
        ([[0, 0, 0, 0]], [0, 0, 0, 0]),
        ([[12, 12, 0]], [0, 0, 0]),
        ([[12, 12, 8, 8]], [0, 0, 0, 0]),
    ],
)
def test_only_links_that_should_be_up_are_down(polls, down):
    view = after(*([gpu(index, nvlinks_up=up) for index, up in enumerate(poll)] for poll in polls))
    assert [count for _, count in series(view, "nccl_gpu_nvlinks_down")] == down


@given(st.lists(st.sampled_from(["nvml", "kernel"]), min_size=1, max_size=30))
def test_a_burst_seen_by_both_reporters_counts_once_in_any_order(reporters):
    view = after(*(xid(reporter, 100 + position / 10) for position, reporter in enumerate(reporters)))
    assert value(view, XIDS) == max(reporters.count("nvml"), reporters.count("kernel"))


@pytest.mark.parametrize(
    "other", [xid("kernel", 1100), xid("kernel", 10), xid("kernel", 1000, on=1), xid("kernel", 1000, code=48)]
)
def test_another_time_gpu_or_code_is_another_error(other):
    assert sum(count for _, count in series(after(xid("nvml", 1000), other), XIDS)) == 2


def test_an_old_record_does_not_turn_the_last_time_back():
    assert value(after(xid("nvml", 1000), xid("kernel", 10)), LAST_XID) == 1000


def test_the_kernel_log_can_make_an_xid_critical_without_counting_it_again():
    view = after(xid("nvml", 100, 149), xid("kernel", 101, 149, message=" NETIR Fatal XC0 i0 Link 00"))
    assert sum(count for _, count in series(view, XIDS)) == 1
    assert value(view, LAST_XID, xid_severity="critical") == 101


def test_an_xid_logged_before_the_first_poll_gets_its_gpu_later():
    assert value(after(xid("kernel", 1, on=1)), XIDS, gpu="", pci_bus_id="0000:01:00") == 1
    assert value(after(xid("kernel", 1, on=1), [gpu(0), gpu(1)]), XIDS, gpu="1", uuid="GPU-1") == 1


def test_xid_series_are_capped_but_a_critical_one_always_shows():
    view = after(*(xid("kernel", 1, code) for code in range(1000, 2000)), xid("kernel", 2))
    assert len(view.xids) == limits.XID_SERIES + 1
    assert view.xids[-1].severity is XidSeverity.CRITICAL


def test_oom_kills_are_counted_only_where_the_kernel_log_is_read():
    assert value(after([gpu(0)]), "nccl_node_oom_kills_total") is None
    assert value(after(KernelLogOpened()), "nccl_node_oom_kills_total") == 0
    view = after(KernelLogOpened(), OomKilled(1, "", 50), KernelLogOpened(), OomKilled(2, "", 70))
    assert value(view, "nccl_node_oom_kills_total") == 2
    assert value(view, "nccl_node_last_oom_kill_timestamp_seconds") == 70


@pytest.mark.parametrize(
    ("model", "down"),
    [
        ("NVIDIA A100-SXM4-80GB", 12),
        ("NVIDIA H100 80GB HBM3", 12),
        ("NVIDIA H200", 12),
        ("NVIDIA GB200", 12),
        ("NVIDIA H200 NVL", 0),
        ("NVIDIA A100 80GB PCIe", 0),
    ],
)
def test_a_gpu_that_takes_no_bridge_is_missing_its_links_even_if_it_never_had_one_up(model, down):
    view = after([gpu(index, model=model, nvlinks_up=up) for index, up in enumerate((12, 12, 12, 0))])
    assert [count for _, count in series(view, "nccl_gpu_nvlinks_down")] == [0, 0, 0, down]
