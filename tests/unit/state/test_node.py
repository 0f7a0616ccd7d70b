"""Filing ranks and logs under their jobs."""

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.files import LogClosed, LogRead
from nccl_exporter.events.logs import CollectiveTimed, NonFiniteLoss, Progress, Timeout
from nccl_exporter.events.probe import Timing
from nccl_exporter.events.ranks import Proof
from nccl_exporter.events.schedulers import Pod, PodsSeen
from tests.support.ranks import Node

FILE = (1, 2)
UID = "0f3c5a1e-1111-2222-3333-444455556666"
POD_LOG = f"/var/log/pods/team_llama-0_{UID}/main/0.log"
TIMEOUT = Timeout(rank=1, group="0", group_rank=1, seq=7, op="ALLREDUCE", timeout_ms=600000)
UNNAMED = {"NCCL_EXPORTER_JOB": "", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}


def keys(node):
    node.tick()
    return [job.key for job in node.snapshot.jobs]


def test_a_log_read_before_its_rank_is_found_moves_to_the_ranks_job():
    node = Node()
    node.apply(LogRead("/tmp/out", FILE, (Progress(step=3), TIMEOUT)))
    assert keys(node) == [("", "/tmp/out")]
    node.launch(2, logs=(FILE,))
    assert keys(node) == [("", "llama")]
    metrics = node.scrape()
    assert metrics.by("rank", "nccl_watchdog_timeouts_total") == {"0": 0, "1": 1}
    assert metrics.value("nccl_training_step") == 3


def test_a_late_answer_from_kubernetes_renames_the_job_and_loses_nothing():
    node = Node()
    node.launch(2, pod_uid=UID, env=UNNAMED)
    node.apply(PodsSeen((Pod(UID, "team", "llama-0"),)))
    assert keys(node) == [("team", "10.0.0.1:29500")]
    node.apply(LogRead(POD_LOG, FILE, (TIMEOUT,)), PodsSeen((Pod(UID, "team", "llama-0", "job/llama"),)))
    assert keys(node) == [("team", "job/llama")]
    assert node.scrape().value("nccl_watchdog_timeouts_total", rank="1") == 1


def test_a_pod_that_does_not_train_is_no_job():
    node = Node()
    node.apply(LogRead(POD_LOG, FILE, (Progress(step=3),)))
    assert keys(node) == []
    node.apply(LogRead(POD_LOG, FILE, (TIMEOUT,)))
    assert keys(node) == [("team", "llama-0")]


def test_a_path_that_only_looks_like_a_pods_gives_no_namespace():
    node = Node()
    node.apply(LogRead(f"/scratch{POD_LOG}", FILE, (TIMEOUT,)))
    assert keys(node) == [("", f"/scratch{POD_LOG}")]


def test_a_rank_seen_through_its_file_and_its_process_is_one_rank():
    node = Node()
    twins = node.launch(1) + node.launch(1, proof=Proof.PROBE_FILE, pid=None)
    node.tick()
    for twin in twins:
        seen = twin.report()
        timed = replace(seen.record, timing_batch=1, timings=(Timing("all_reduce", 8, 0.01, "host_poll"),))
        node.apply(replace(seen, record=timed))
    node.tick()
    assert [rank.pid for rank in node.job.ranks] == [100]
    assert node.scrape().value("nccl_collective_duration_seconds_count") == 1


def test_a_wrapper_script_does_not_stand_in_for_the_rank_that_it_started():
    node = Node()
    node.launch(1, probe=False, proof=Proof.LAUNCHED, pid=7)
    node.tick()
    (rank,) = node.launch(1)
    node.tick(3)
    rank.exit()
    node.tick()
    assert (node.states(), node.job.restarts) == (["exited"], 0)


def test_a_restart_counts_once_and_forgets_ranks_that_did_not_come_back():
    node = Node()
    old = node.launch(4)
    node.tick(3)
    for rank in old:
        rank.exit()
    node.tick()
    node.launch(2)
    node.tick()
    assert (node.states(), node.job.restarts, node.job.evidence.world_size) == (["running"] * 2, 1, 2)


def test_two_worlds_in_one_allocation_are_two_jobs():
    node = Node()
    node.launch(2, slurm_id="42", env=UNNAMED)
    node.launch(2, slurm_id="42", env={**UNNAMED, "MASTER_PORT": "29501"})
    assert keys(node) == [("", "slurm-42"), ("", "slurm-42/10.0.0.1:29501")]


def test_a_replayed_failure_keeps_its_own_time():
    node = Node()
    yesterday = node.now.wall - 86400
    node.apply(LogRead("/a", FILE, (replace(TIMEOUT, time=yesterday),), replayed_until=node.now.wall))
    node.apply(LogRead("/b", (1, 3), (TIMEOUT,), replayed_until=yesterday))
    node.apply(LogRead("/c", (1, 4), (TIMEOUT, Progress(step=1), Progress(step=2)), replayed_until=node.now.wall))
    node.tick()
    assert node.scrape().by("training_job", "nccl_last_timeout_timestamp_seconds") == {"/a": yesterday, "/b": yesterday}


def test_a_nan_that_tee_writes_to_two_files_counts_once():
    node = Node()
    node.launch(2, logs=(FILE, (1, 3)))
    node.tick()
    node.apply(LogRead("/run/attempt_0/1/stdout.log", FILE, (NonFiniteLoss(), NonFiniteLoss())))
    node.apply(LogRead("/out", (1, 3), tuple(NonFiniteLoss(local_rank=local) for local in (1, 1, 0))))
    node.tick()
    assert node.scrape().value("nccl_training_nonfinite_losses_total") == 3


def test_inspector_files_of_one_folder_fill_one_histogram():
    node = Node()
    timed = CollectiveTimed(op="all_reduce", size_bytes=2**25, seconds=0.001, bus_bytes_per_second=4e10)
    for pid in (1, 2):
        node.apply(LogRead(f"/insp/host-pid{pid}.log", (1, pid), (timed,)))
    node.tick()
    buckets = node.scrape().by("le", "nccl_collective_duration_seconds_bucket", training_job="/insp")
    assert (buckets["0.0005"], buckets["0.002"], buckets["+Inf"]) == (0, 2, 2)


def test_finished_jobs_give_way_to_a_live_one_and_everything_expires():
    node = Node(retention=60)
    for index in range(limits.JOBS + 5):
        node.apply(LogRead(f"/{index}.log", (1, index), (TIMEOUT,)), LogClosed(f"/{index}.log"))
    (rank,) = node.launch(1)
    assert JobKey("", "llama") in keys(node)
    assert len(node.snapshot.jobs) == limits.JOBS
    assert {refusal.reason for refusal in node.state.take_refusals()} == {"old_job"}
    rank.exit()
    node.tick(62)
    assert (node.state.jobs, node.state._ranks, node.state._logs) == ({}, {}, {})


def test_a_step_that_waited_in_the_queue_keeps_its_time():
    node = Node()
    read_at = node.now
    node.tick()
    node.apply(LogRead("/tmp/out", FILE, (Progress(step=3),), at=read_at))
    (job,) = node.state.jobs.values()
    assert job.training.moved_at == read_at.mono
