import shutil

import pytest

from nccl_exporter.events.schedulers import SlurmJob
from nccl_exporter.sources.slurm import SlurmSource, source
from nccl_exporter.sources.slurm.cgroups import find_jobs
from nccl_exporter.sources.slurm.squeue import JobRecord, SqueueError, ask, parse

SCOPE = "system.slice/slurmstepd.scope"
SLUID = "sEKNKTV3WPV500"
RUNNING = JobRecord("42", "physics", 2, terminating=False, user="u1001", partition="gpu")


def write_cgroup(root, path, *pids):
    (root / path).mkdir(parents=True, exist_ok=True)
    (root / path / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in pids))


class Node:
    """A cgroup tree with one job, a clock, and a controller that counts the questions put to it."""

    def __init__(self, sysfs):
        self.root = sysfs / "fs/cgroup"
        self.source = SlurmSource("gpu-7", sysfs=str(sysfs), squeue=str(sysfs / "squeue"))
        self.now, self.answer, self.questions = 0, RUNNING, 0
        self.set_pids(10, 11)

    def set_pids(self, *pids):
        write_cgroup(self.root, f"{SCOPE}/job_42/step_0/user/task_0", *pids)

    def ask(self, *_):
        self.questions += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def run(self, seconds=2):
        for _ in range(seconds // 2):
            self.now += 2
            jobs, self.health = self.source.poll(lambda: self.now)
        return jobs


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path)
    monkeypatch.setattr(source, "ask", node.ask)
    return node


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (f"{SCOPE}/job_42/step_batch/user/task_0", ["42"]),
        (f"system.slice/gpu-7_slurmstepd.scope/{SLUID}/step_0/user/task_3", [SLUID]),
        ("freezer/slurm/uid_1000/job_42/step_0", ["42"]),
        ("cpuset/slurm_gpu-7/uid_1000/job_42/step_0", ["42"]),
        (f"{SCOPE}/system", []),
        (f"user.slice/user-1000.slice/user@1000.service/{SCOPE}/job_42/step_0", []),
    ],
)
def test_cgroup_layouts(tmp_path, path, expected):
    write_cgroup(tmp_path, path, 10)
    assert list(find_jobs(tmp_path)) == expected


@pytest.mark.parametrize(
    ("output", "cgroup_id", "expected"),
    [
        ("42|42|N/A|RUNNING|N/A|2|u1001|gpu|physics\n", "42", RUNNING),
        (f"{SLUID}|42|N/A|RUNNING|None|2|u1001|gpu|physics\n", SLUID, RUNNING),
        ("43|43|N/A|CANCELLED|N/A|1|u1001|gpu|x\n42|42|N/A|RUNNING|N/A|2|u1001|gpu|physics\n", "42", RUNNING),
        ("43|43|42|RUNNING|N/A|2|u1001|gpu|physics\n", "43", RUNNING),
        ("42|42|N/A|RUNNING|N/A|2|u1001|gpu|(null)\n", "42", RUNNING._replace(account="")),
        ("42|42|N/A|RUNNING|N/A|2|u1001|gpu|a|b\x1b\n", "42", RUNNING._replace(account="a|b?")),
        ("42|42|N/A|COMPLETING|N/A|2|u1001|gpu|physics\n", "42", RUNNING._replace(terminating=True)),
        ("42|42|N/A|RUNNING|2026-01-01T10:00:00|2|u1001|gpu|physics\n", "42", RUNNING._replace(terminating=True)),
    ],
    ids=["plain", "sluid", "array", "heterogeneous", "no-account", "odd-account", "cancelled", "grace-time"],
)
def test_squeue_rows(output, cgroup_id, expected):
    assert parse(output, cgroup_id) == expected


def test_failures_name_their_cause(tmp_path):
    with pytest.raises(SqueueError, match="PrivateData"):
        parse("", "42")
    with pytest.raises(SqueueError, match="PATH"):
        ask(str(tmp_path / "squeue"), "42")


def test_a_steady_job_is_asked_about_once_in_two_minutes(node):
    assert node.run() == (SlurmJob("42", "42", "physics", owner="u1001", queue="gpu"),)
    node.run(1200)
    assert 8 <= node.questions <= 14
    assert node.health.up


def test_a_node_of_a_large_job_asks_less(node):
    node.answer = RUNNING._replace(nodes=2048)
    node.run(1200)
    assert node.questions == 1


def test_a_lost_process_brings_a_question_at_once_and_a_brief_one_does_not(node):
    node.run(30)
    node.answer = RUNNING._replace(terminating=True)
    node.set_pids(10, 11, 12)
    node.run(4)
    node.set_pids(10, 11)
    assert not node.run()[0].terminating
    node.set_pids(10)
    assert node.run()[0].terminating


def test_a_frozen_job_is_terminating_until_it_resumes_even_with_the_controller_down(node):
    node.run()
    node.answer = SqueueError("down")
    freeze = node.root / SCOPE / "job_42/step_0/user/cgroup.freeze"
    freeze.write_text("1\n")
    assert node.run() == (SlurmJob("42", "42", "physics", terminating=True, owner="u1001", queue="gpu"),)
    freeze.write_text("0\n")
    assert node.run() == (SlurmJob("42", "42", "physics", owner="u1001", queue="gpu"),)


def test_a_controller_that_is_down_is_reported_and_not_hammered(node):
    node.answer = SqueueError("is slurmctld up?")
    assert node.run(600) == (SlurmJob("42", "42", ""),)
    assert (node.health.up, node.health.expected, node.health.detail) == (False, True, "is slurmctld up?")
    assert node.questions <= 11
    node.answer = RUNNING
    assert node.run(182)[0].account == "physics"
    assert node.health.up


def test_an_ended_job_gets_one_last_question_and_is_forgotten_later(node):
    node.run(30)
    node.answer = RUNNING._replace(terminating=True)
    shutil.rmtree(node.root / SCOPE / "job_42")
    assert node.run(600)[0].terminating
    assert node.questions == 2
    assert node.run(1300) == ()
    assert not node.health.expected


def test_a_requeued_job_is_no_longer_terminating(node):
    node.answer = RUNNING._replace(terminating=True)
    node.run(30)
    node.set_pids()
    node.run(120)
    node.answer = RUNNING
    node.set_pids(20)
    assert not node.run()[0].terminating


@pytest.mark.parametrize(
    ("parent", "is_found"),
    [
        ("hpc.slice", True),
        ("hpc.slice/hpc-slurm.slice", True),
        ("user.slice/user-7.slice/user@7.service/app.slice", False),
        ("kubepods.slice/kubepods-pod1.slice/system.slice", False),
    ],
)
def test_jobs_are_found_in_whichever_slice_only_root_can_make(tmp_path, parent, is_found):
    write_cgroup(tmp_path, f"{parent}/slurmstepd.scope/job_42/step_0", 10)
    assert list(find_jobs(tmp_path)) == ["42"] * is_found
