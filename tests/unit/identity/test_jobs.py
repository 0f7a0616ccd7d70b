import pytest

from nccl_exporter.events.ranks import Process, Proof
from nccl_exporter.events.schedulers import Pod, SlurmJob
from nccl_exporter.identity import cgroups, environment
from nccl_exporter.identity.jobs import job_key, job_of_rank, rendezvous

UID = "0f3c5a1e-1111-2222-3333-444455556666"
MEET = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
LOCAL = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
OWN_MASTER = {"MASTER_ADDR": "p.s.team.svc.cluster.local", "MASTER_PORT": "41234", "TORCHELASTIC_RUN_ID": UID}
STANDALONE = {**OWN_MASTER, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("env", "pod", "slurm", "expected"),
    [
        ({**MEET, "NCCL_EXPORTER_JOB": "mine"}, Pod(UID, "team", "p", "job/x"), None, ("team", "mine")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "r"}, Pod(UID, "team", "p", "job/x"), None, ("team", "job/x")),
        (LOCAL, Pod(UID, "team", "p", "job/sweep"), None, ("team", "job/sweep/p")),
        (LOCAL, Pod(UID, "team", "p", "pytorchjob/x"), None, ("team", "pytorchjob/x")),
        (
            MEET,
            Pod(UID, "team", "p", "raycluster/r", hosts_many_jobs=True),
            None,
            ("team", "raycluster/r/10.0.0.1:29500"),
        ),
        (LOCAL, Pod(UID, "team", "p"), None, ("team", "p:29500")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "r"}, None, SlurmJob("sEKN", "42", "physics"), ("physics", "slurm-42")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "r"}, None, None, ("", "r")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "none"}, None, None, ("", "10.0.0.1:29500")),
        ({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}, None, None, ("", "node-a:29500")),
        (STANDALONE, Pod(UID, "team", "p", "job/sweep", has_siblings=True), None, ("team", "job/sweep/p")),
        (STANDALONE, Pod(UID, "team", "p", "job/only"), None, ("team", "job/only")),
        ({**STANDALONE, "WORLD_SIZE": "4"}, Pod(UID, "team", "p", "job/x", has_siblings=True), None, ("team", "job/x")),
        (OWN_MASTER, Pod(UID, "team", "p", "job/x", has_siblings=True), None, ("team", "job/x")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "1"}, None, None, ("", "1/10.0.0.1")),
        ({**LOCAL, "TORCHELASTIC_RUN_ID": "default"}, None, None, ("", "default/node-a")),
        ({**MEET, "TORCHELASTIC_RUN_ID": "28411"}, None, None, ("", "28411")),
        ({**MEET, "SLURM_JOB_ID": "42"}, None, None, ("", "10.0.0.1:29500")),
    ],
)
def test_a_job_is_named_by_the_first_thing_that_names_it(env, pod, slurm, expected):
    process = Process(key="k", started=0, proof=Proof.PROBE, slurm_id=slurm and slurm.cgroup_id)
    assert job_of_rank(process, env, rendezvous(env, None), pod, slurm, "node-a") == expected


def test_a_name_is_short_printable_and_keeps_its_end():
    name = job_key("", "/deep" * 100 + "/a\n\x1b[31m\udcff.log").name
    assert (len(name), name[-13:]) == (200, "a ?[31m?.log".rjust(13, "/"))


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        (f"4:memory:/kubepods/burstable/pod{UID}/abc", (UID, None)),
        (f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-a.scope", (UID, None)),
        (f"0::/../../kubepods-besteffort-pod{UID.replace('-', '_')}.slice/docker-a.scope", (UID, None)),
        (f"0::/kubepods/pod{UID}/abc/pod{'a' * 8}{UID[8:]}", (UID, None)),
        ("0::/system.slice/n1_slurmstepd.scope/job_42/step_0/user/task_1", (None, "42")),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_batch/user/task_0", (None, "sEKNKTV3WPV500")),
        ("7:cpuset:/slurm_n1/uid_1000/job_42/step_0", (None, "42")),
        ("0::/system.slice/slurmstepd.scope/system", (None, None)),
        ("0::/user.slice/user-7.slice/user@7.service/app.slice/slurmstepd.scope/job_42", (None, None)),
        (f"0::/user.slice/user-7.slice/user@7.service/x-pod{UID}.slice", (None, None)),
        (f"0::/kubepods/pod{UID}/abc/system.slice/slurmstepd.scope/job_42/step_0/user/task_0", (UID, "42")),
        (f"0::/system.slice/slurmstepd.scope/job_42/step_0/pod{UID}", (None, "42")),
        ("0::/hpc.slice/slurmstepd.scope/job_42/step_0", (None, "42")),
        ("0::/", (None, None)),
    ],
)
def test_the_owner_of_a_cgroup(cgroup, expected):
    assert cgroups.owner(cgroup + "\n") == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (b"RANK=9\0WORLD_SIZE=16\0LOCAL_RANK=1\0SLURM_PROCID=1\0SLURM_NTASKS=2", (9, 16)),
        (b"SLURM_PROCID=1\0SLURM_NTASKS=2", (1, 2)),
        (b"LOCAL_RANK=3\0SLURM_PROCID=1\0SLURM_NTASKS=2", None),
        (b"OMPI_COMM_WORLD_RANK=3\0OMPI_COMM_WORLD_SIZE=4", (3, 4)),
        ("RANK=²\0WORLD_SIZE=4".encode(), None),
        (b"RANK=4\0WORLD_SIZE=4", None),
    ],
)
def test_the_rank_in_an_environment(environ, expected):
    assert environment.rank_and_world(environment.kept_variables(environ)) == expected


def test_secrets_are_not_kept():
    assert environment.kept_variables(b"HF_TOKEN=x\0RANK=1\0\xff=\xff") == {"RANK": "1"}
