"""`analyze` on what PyTorch's new NCCL backend logs and dumps."""

import json

import pytest

from lab.fake_hook import FakeHook
from nccl_exporter.cli import main


def timed_out(rank, group="0", group_rank=None, second=20):
    head = f"[rank{rank}]:[E101 04:23:{second}.535682067"
    who = f"[TC][rank={rank if group_rank is None else group_rank}][name={group}]"
    return (
        f"{head} WorkNCCL.cpp:379] {who} Operation timed out after {600_300 + rank} ms\n"
        f"{head} FlightRecorderHook.cpp:606] FlightRecorderHook: dumping trace on collective failure\n"
        f"{head} ProcessGroupNCCL.cpp:720] {who} Aborting process on rank {rank} due to timeout - timeout watchdog detected operation timeout\n"
        f"{head} ProcessGroupNCCL.cpp:725] {who} Waiting 15000ms for health check and flight recorder dump before aborting\n"
    )


def steps(first, last):
    return "".join(f"step {step} loss 1.{step}\n" for step in range(first, last + 1))


@pytest.fixture
def analyze(tmp_path, capsys):
    def analyze(log="", dumps=(), output="json"):
        if log:
            (tmp_path / "job.log").write_text(log)
        for torch in dumps:
            (tmp_path / f"comm_lib_trace_rank_{torch.rank}").write_bytes(torch.dump(backend=torch.backend))
        status = main(["analyze", f"--format={output}", str(tmp_path)])
        text = capsys.readouterr().out
        return json.loads(text) | {"exit": status} if output == "json" else text

    return analyze


def test_a_rank_that_times_out_in_several_groups_is_counted_once(analyze):
    log = steps(1, 5) + timed_out(0, "4314d7ee", 0) + timed_out(2, "4314d7ee", 1) + timed_out(3, "d876ba23", 1)
    found = analyze(log + "".join(timed_out(rank, second=21) for rank in (0, 2, 3)))
    assert (found["suspect_ranks"], sorted(each["rank"] for each in found["timeouts"])) == ([1], [0, 2, 3])


def test_ranks_that_run_on_and_end_well_after_the_abort_are_victims_of_a_failed_job(analyze):
    ends = "".join(
        f"[rank{rank}]:[W101 04:23:25.100000000 ProcessGroupNCCL.cpp:1553] Warning: WARNING: destroy_process_group() was not called before program exit\n"
        for rank in (0, 2, 3)
    )
    log = steps(1, 5) + "".join(map(timed_out, (0, 2, 3))) + steps(6, 20) + "Training completed\n" + ends
    found = analyze(log)
    assert (found["exit"], found["cause"], found["suspect_ranks"]) == (1, "collective_timeout", [1])
    assert "again" not in analyze(log, output="text")


def test_steps_from_an_earlier_checkpoint_after_the_abort_are_a_new_start(analyze):
    assert "again" in analyze(steps(1, 50) + "".join(map(timed_out, (0, 2, 3))) + steps(41, 45), output="text")


def test_where_several_are_silent_any_may_be_a_stage_that_has_yet_to_time_out(analyze):
    assert analyze("".join(timed_out(rank) for rank in range(16) if rank not in (5, 6)))["suspect_ranks"] == []


def test_the_advice_is_to_fetch_the_dumps_and_not_to_switch_them_on(analyze):
    text = analyze("".join(map(timed_out, (0, 2, 3))), output="text")
    assert ("comm_lib_trace_rank_N" in text, "TORCH_NCCL_" in text, "--timing" in text) == (True, False, False)


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("timeout - timeout watchdog detected operation timeout", "collective_timeout"),
        ("error - timeout watchdog detected operation error", "nccl_error"),
        ("error - nccl hit async error: remote process exited or there was a network error", "network_error"),
    ],
)
def test_an_abort_alone_is_a_failure_that_names_nobody(analyze, reason, cause):
    found = analyze(
        f"[rank2]:[E101 04:23:21.538537604 ProcessGroupNCCL.cpp:720] [TC][rank=2][name=0] Aborting process on rank 2 due to {reason}\n"
    )
    assert (found["cause"], found["suspect_ranks"]) == (cause, [])


def job(backend="nccl2", ranks=range(4), **options):
    torches = [FakeHook(backend, rank=rank, world=4, **options) for rank in ranks]
    for torch in torches:
        torch.run(10)
        torch.run(3 * torch.rank, f"send {torch.rank}->0")  # So that the counters differ.
    return torches


@pytest.mark.parametrize("backend", ["nccl2", "gloo"])
def test_dumps_show_an_odd_call_and_a_rank_that_waits_in_nothing(analyze, backend):
    dumps = job(backend)
    for torch in dumps:
        torch.call("broadcast" if torch.rank == 2 else "all_reduce")
    found = analyze(dumps=dumps)
    assert (found["cause"], found["suspect_ranks"]) == ("collective_mismatch", [2])
    dumps[2] = job(backend)[2]
    found = analyze(dumps=dumps)
    assert (found["cause"], found["suspect_ranks"]) == ("collective_timeout", [2])
    assert {(each["last_enqueued"], each["last_completed"]) for each in found["seqnums"]} == {(11, 10), (10, 10)}


def test_the_rank_that_wrote_no_dump_is_named_only_with_the_log(analyze):
    dumps = job(ranks=(0, 2, 3))
    for torch in dumps:
        torch.call()
    assert analyze(dumps=dumps)["suspect_ranks"] == []
    assert analyze("".join(map(timed_out, (0, 2, 3))))["suspect_ranks"] == [1]


def test_counters_of_a_group_that_has_left_the_ring_are_not_taken_for_sequence_numbers(analyze):
    dumps = job(ring=16)
    for torch in dumps:
        torch.new_group("7", range(4))
        torch.run(20, group="7")
        torch.call(group="7")
    found = analyze(dumps=dumps)
    assert (found["suspect_ranks"], {each["group"] for each in found["seqnums"]}) == ([], {"7"})
