import pytest

from nccl_exporter.events.schedulers import Pod
from nccl_exporter.identity.jobs import LogOrigin, origin_of_log
from nccl_exporter.parsers.log_paths import POD_LOGS, Attempt, is_runtime_log, pod_of_log, worker_of

UID = "0c9a1f7e-1111-2222-3333-444455556666"
POD = f"ml_train-0_{UID}"


@pytest.mark.parametrize("name", ["stdout.log", "error.json", "stderr.log.1", "stderr.log.gz", "nccl.log"])
def test_any_file_in_a_workers_folder_is_that_workers(name):
    path = f"/scratch/run/attempt_2/7/{name}"
    assert worker_of(path) == ("/scratch/run", 7)
    assert origin_of_log(path, ()) == LogOrigin("/scratch/run", local_rank=7)
    assert Attempt.of(path) == Attempt(Attempt.of("/scratch/run/attempt_0/1/stdout.log").launcher, 2)


@pytest.mark.parametrize(
    ("path", "local_rank", "attempt"),
    [
        ("attempt_3/1/stdout.log", 1, 3),
        ("/attempt_1/x/attempt_3/2/stdout.log", 2, 3),
        ("/a\nb/attempt_3/2/stdout.log", 2, 3),
        ("/run/attempt_3/train.log", None, 3),
        ("/run/attempt_3/260520/stdout.log", None, 3),
        ("/run/attempt_3/1/deeper/stdout.log", None, 3),
        ("/run/attempt_final/1/stdout.log", None, 0),
        ("/run/my_attempt_3/1/stdout.log", None, 0),
    ],
)
def test_a_file_that_ranks_may_share_has_an_attempt_and_no_worker(path, local_rank, attempt):
    worker = worker_of(path)
    assert (worker and worker.local_rank, Attempt.of(path).number) == (local_rank, attempt)


@pytest.mark.parametrize("name", ["0.log", "3.log.20260520-100000"])
def test_a_pods_log_names_its_pod_in_a_trusted_folder(name):
    assert pod_of_log(f"{POD_LOGS}/{POD}/main/{name}", {POD_LOGS}) == Pod(UID, "ml", "train-0")


@pytest.mark.parametrize(
    "folder", ["/scratch/", "/scratch/pods/", f"/scratch{POD_LOGS}/", f"{POD_LOGS}/{POD}/main/", f"{POD_LOGS}x/", ""]
)
def test_elsewhere_it_names_none_but_still_counts_restarts(folder):
    first, second = (f"{folder}{POD}/main/{number}.log" for number in range(2))
    assert origin_of_log(first, {POD_LOGS}) == LogOrigin(first)
    assert Attempt.of(second) == Attempt(Attempt.of(first).launcher, 1)
    assert Attempt.of(second) != Attempt.of(second.replace("/main/1", "/sidecar/1"))


@pytest.mark.parametrize("folder", ["llama_7b_1", f"run_{UID}"])
def test_logs_numbered_by_rank_are_no_restarts(folder):
    path = f"/scratch/{folder}/ranks/1.log"
    assert Attempt.of(path) == Attempt(path, 0)


def test_only_a_runtimes_current_file_has_its_shape():
    assert all(map(is_runtime_log, [f"/data/{POD}/main/0.log", "/docker/ab12/ab12-json.log"]))
    assert not any(map(is_runtime_log, [f"/data/{POD}/main/0.log.key", "/docker/ab12/cd34-json.log", "/etc/0.log"]))
