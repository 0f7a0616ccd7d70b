"""The probe in awkward spots, inside a real PyTorch. The cases are in lab/training/lone_rank.py."""

import json
import signal
import subprocess
from contextlib import closing

import pytest

from lab import stand_in
from lab.daemon import EXPORTER, Daemon
from lab.jobs import LoneRank
from lab.platforms import Gloo, StandIn, on_nccl2, torch_version
from lab.servers import fetch

ON = ("gloo", "stand-in")
old_backend_only = pytest.mark.skipif(on_nccl2(), reason="of the old NCCL backend: make test-torch TORCH=2.14.1")
nccl2_only = pytest.mark.skipif(not on_nccl2(), reason="of nccl2 and the recorder's hook")


@pytest.fixture
def run(tmp_path):
    def run(platform, *case, **options):
        with closing(LoneRank(platform(tmp_path), *case, **options)) as rank:
            return rank.finding()

    return run


@pytest.fixture
def on_nccl(run):
    if reason := StandIn.why_unavailable():
        pytest.skip(reason)
    return lambda *case, **options: run(StandIn, *case, **options)


@nccl2_only
@pytest.mark.parametrize("timing", [False, True])
def test_on_nccl2_entries_are_read_while_the_driver_blocks_and_the_watchdog_is_seen_to_be_held(
    on_nccl, tmp_path, timing
):
    found = on_nccl("blocked_driver", timing=timing)
    assert (found["dumps"], found["unwatched"]) == (["counters", "entries"], True)
    assert [(op["op"], op["seq"], op.get("started")) for op in found["pending"]] == [("all_reduce", 1001, None)]
    assert [context for context in stand_in.contexts(tmp_path / "gpus") if "probe" in context.thread] == []


@old_backend_only
@pytest.mark.parametrize("timing", [False, True])
def test_entries_are_not_read_while_the_driver_blocks_and_the_counters_answer(on_nccl, tmp_path, timing):
    found = on_nccl("blocked_driver", timing=timing)
    assert found["dumps"] == ["counters"]
    place = {"group": "0", "group_title": "default_pg: rank 0", "seq": 1001}
    assert found["pending"] == [{"op": "unknown", **place, "timeout": 600, "started": timing or None}]
    assert [(op["op"], op["seq"]) for op in found["pending_after"]] == [("all_reduce", 1001)]
    assert [(context.gpu, "probe" in context.thread) for context in stand_in.contexts(tmp_path / "gpus")] == [
        (2, False)
    ]


@old_backend_only
@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"PRETEND_ROCM": "1"}, "ROCm"),
        ({"NCCL_BLOCKING_WAIT": "yes"}, "BLOCKING_WAIT"),
        *[({"TORCH_DIST_USE_NCCL2": "1"}, "the nccl2 backend has no recorder")] * (torch_version() == (2, 14)),
    ],
)
def test_a_recorder_that_is_unsafe_or_absent_is_left_alone_and_the_record_says_why(on_nccl, env, reason):
    found = on_nccl("unsafe", env=env)
    assert (found["dumps"], found["backend"]) == ([], "nccl")
    assert reason in found["limit"]


def test_a_group_that_the_debug_wrapper_hides_is_still_read(on_nccl):
    assert on_nccl("long_ring", env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}) is True


def test_the_line_of_a_call_that_the_host_has_left_is_read_without_importing_anything(on_nccl):
    assert on_nccl("calling_line") == {"callers": ["reduce", "calling_line"], "imported": [], "imports_lazily": True}


def test_a_rank_that_waits_in_init_process_group_tells_who_it_is_and_its_timeout(run, platform):
    if platform.backend == "nccl" and not on_nccl2():
        pytest.skip("the old backend waits in its first collective instead")
    waiting = {"progress": None, "pending": [{"op": "unknown", "timeout": 7200}]}
    assert run(platform, "alone_in_a_world_of_two") == {
        "rank": 1,
        "world_size": 2,
        "backend": platform.backend,
        **waiting,
    }


def test_each_backend_of_a_group_has_numbers_of_its_own(on_nccl):
    # The hook has one count for both, and gloo's own takes in its sends. The last of gloo's calls was the 37th.
    assert on_nccl("two_backends") == {"0": 30, "0/gloo": 37 if torch_version() >= (2, 16) else 10}


@nccl2_only
def test_a_call_that_raised_an_error_is_not_waited_in(on_nccl):
    assert on_nccl("call_that_raises") == []


@nccl2_only
def test_a_backend_from_outside_pytorch_is_read_through_the_hook(run):
    note = "the own backend does not tell when an operation ends, so its numbers count calls"
    assert run(Gloo, "own_backend") == {"completed": [25], "limit": None, "pending": [], "notes": [note]}


def test_a_recorder_of_an_unknown_shape_is_reported_with_the_version_and_progress_is_still_seen(platform, tmp_path):
    with (
        closing(LoneRank(platform(tmp_path), "changed_recorder")) as rank,
        Daemon(collectors=("processes", "probe")) as daemon,
    ):
        labels = {"training_job": rank.name, "torch": rank.finding(), "reason": "unknown_shape"}
        daemon.wait_for(lambda m: m.value("nccl_recorder_unreadable_info", **labels), "the report")
        daemon.wait_for(lambda m: m.states(rank.name) == {0: "running"}, "its progress")
        only = ["--no-collector.processes", "--no-collector.nvml", f"--probe.dir={tmp_path}"]
        for command in ("status", "doctor"):
            words = [EXPORTER, command, f"--web.listen-address=127.0.0.1:{daemon.port}", *only]
            done = subprocess.run(words, capture_output=True, text=True, check=False)
            assert f"cannot read the recorder of PyTorch {labels['torch']}, because it reads in a shape" in done.stdout
            assert done.returncode == (command == "doctor")


@old_backend_only
def test_entries_are_not_read_at_exit(on_nccl):
    assert on_nccl("exit_after_destroying") is False


def test_under_gevent_the_stack_is_the_main_threads_and_sigterm_still_kills(tmp_path):
    with closing(LoneRank(Gloo(tmp_path), "gevent")) as rank:
        assert rank.finding() != []
        assert rank.wait(60) == -signal.SIGTERM


def test_a_program_that_only_imports_torch_has_no_thread_of_the_probes_and_nor_has_its_child(run):
    alone = run(Gloo, "before_any_group", probe=False)
    assert (alone["threads"], alone["threads_in_child"]) == (1, 1)
    assert run(Gloo, "before_any_group") == alone


def test_a_mocked_sleep_is_not_the_probes(run):
    assert run(Gloo, "mocked_sleep") == 0


@pytest.mark.parametrize(("case", "length"), [((), 2000), (("TORCH_NCCL_TRACE_BUFFER_SIZE",), 2500)])
def test_the_history_keeps_the_length_that_pytorch_or_the_script_chose(on_nccl, case, length):
    assert on_nccl("ring", *case) == length


def test_a_long_history_does_not_delay_the_numbers(run, platform):
    assert run(platform, "long_ring") is True


@pytest.mark.parametrize("limit", [(), ("RLIMIT_AS",), ("RLIMIT_DATA",)])
def test_a_whole_ring_is_read_with_the_gil_released_unless_memory_could_be_refused(run, platform, limit):
    if torch_version() < (2, 11):
        pytest.skip("its recorder is off by default")
    is_direct = torch_version() in ((2, 14), (2, 16)) and not limit
    found = run(platform, "whole_ring", *limit, timing=True)
    assert found == {"is_the_same": True, "entries": 2000, "is_direct": is_direct, "children": [0]}


def test_a_world_that_is_made_again_at_once_has_its_own_numbers(run, platform):
    assert run(platform, "made_again") == [7]


@pytest.mark.parametrize(
    ("how", "env", "gpu"),
    [("bound", {}, 2), ("lazy", {"LOCAL_RANK": "2"}, 2), pytest.param("lazy", {}, None, marks=old_backend_only)],
)
def test_a_rank_with_a_context_on_every_gpu_is_given_its_own_or_none(on_nccl, how, env, gpu):
    assert on_nccl("contexts_everywhere", how, env=env) == (gpu and f"GPU-00000000-0000-4000-8000-{gpu:012x}")


def test_timing_is_switched_on_unless_the_script_has_made_it_costly(on_nccl):
    assert on_nccl("timing", timing=True) == {"timed": True, "notes": []}
    found = on_nccl("timing", "CUDA_DEVICE_MAX_CONNECTIONS=1", timing=True)
    assert (found["timed"], ["CUDA_DEVICE_MAX_CONNECTIONS=1" in note for note in found["notes"]]) == (False, [True])


def test_groups_past_the_limit_are_counted_and_the_one_in_use_is_kept(on_nccl, tmp_path):
    with (
        closing(LoneRank(StandIn(tmp_path), "many_groups")) as rank,
        Daemon(collectors=("processes", "probe")) as daemon,
    ):
        assert rank.finding() is True
        daemon.wait_for(lambda m: m.value("nccl_exporter_dropped_total", reason="too_many_groups"), "the count", 20)
        [job] = [job for job in json.loads(fetch(f"{daemon.url}/status"))["jobs"] if job["training_job"] == rank.name]
        assert job["partial"] == ["probe: only the 128 process groups used last are reported"]


def test_after_an_execv_the_new_program_is_followed_as_a_restart(tmp_path):
    with closing(LoneRank(Gloo(tmp_path), "execv")) as rank, Daemon(collectors=("processes", "probe")) as daemon:

        def completed(metrics):
            return metrics.value("nccl_last_completed_seqnum", training_job=rank.name) or 0

        rank.stdout.readline()
        daemon.wait_for(lambda metrics: completed(metrics) >= 100, "the first program")
        print(file=rank.stdin, flush=True)
        metrics = daemon.wait_for(lambda metrics: completed(metrics) == 7, "the second program", timeout=90)
        assert metrics.value("nccl_job_restarts_total", training_job=rank.name) == 1
