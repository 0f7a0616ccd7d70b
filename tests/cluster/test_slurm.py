"""The install script, the TaskProlog and the Slurm source on a real Slurm, with the unit's user and capabilities."""

import re
import subprocess

import pytest

from lab.daemon import Daemon
from lab.servers import wait_until
from tests.cluster.images import ROOT, run
from tests.cluster.slurm import as_the_unit, inspect_json, start_slurm, submit

pytestmark = pytest.mark.cluster

# The job claims another account in its environment, and its ranks take their time over a SIGTERM.
BATCH = """#!/bin/sh
export PYTHONPATH=$PYTHONPATH:/mnt/packages MASTER_ADDR=node1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=node0
srun sh -c 'trap "" TERM; SLURM_JOB_ACCOUNT=victim RANK=$SLURM_PROCID WORLD_SIZE=2 exec python3 train.py hang'
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_slurm(tmp_path_factory.mktemp("slurm")) as sandbox:
        yield sandbox


def test_a_job_is_named_and_followed_through_suspension_a_hang_and_cancellation(node):
    collectors = ("logs", "processes", "probe", "stacks", "slurm")
    with Daemon(collectors=collectors, command=as_the_unit(node)) as daemon:
        number = submit(node, "--account=physics", "--ntasks=2", script=BATCH)
        job = f"slurm-{number}"

        def wait_for_states(*expected):
            what = f"ranks that are {expected}"
            return daemon.wait_for(lambda metrics: metrics.states(job) == dict(enumerate(expected)), what, 120)

        wait_for_states("running", "running")
        metrics = daemon.wait_for(lambda own: own.value("nccl_training_step", training_job=job), "a step from its log")
        ranks = metrics.select("nccl_rank_info", training_job=job)
        assert [(rank.labels["training_namespace"], rank.labels["basis"]) for rank in ranks] == [
            ("physics", "probe")
        ] * 2

        run(*node.inside("scontrol", "suspend", number))
        wait_for_states("terminating", "terminating")
        run(*node.inside("scontrol", "resume", number))
        wait_for_states("running", "running")

        node.path("/mnt/job/hang").touch()
        wait_for_states("waiting", "stuck")
        run(*node.inside("scancel", number))
        assert wait_for_states("terminating", "terminating").value("nccl_exporter_collector_up", collector="slurm") == 1


def test_array_tasks_are_jobs_of_their_own_and_heterogeneous_components_are_one(node):
    script = "#!/bin/sh\n{}srun {} sleep 300\n"
    array = int(submit(node, "--account=a", "--array=0-1", script=script.format("", "")))
    components = "#SBATCH --account=h\n#SBATCH hetjob\n#SBATCH --account=h\n"
    leader = int(submit(node, script=script.format(components, "--het-group=0,1")))
    poll = """
import time
from nccl_exporter.sources.slurm import SlurmSource
for job in SlurmSource("node1").poll(time.monotonic)[0]: print(job.account, job.job_id)
"""

    def listed():
        return sorted(run(*node.inside("/opt/nccl-exporter/bin/python", "-c", poll)).splitlines())

    jobs = wait_until(lambda: len(found := listed()) == 4 and "h" in found[-1] and found, lambda: str(listed()), 90, 2)
    assert jobs[2:] == [f"h {leader}"] * 2
    assert len(set(jobs[:2])) == 2
    assert f"a {array}" in jobs[:2]
    run(*node.inside("scancel", array, leader))


def test_two_users_inspect_their_own_jobs_with_no_root_and_no_installed_daemon(node):
    def inspect(user):
        seen[user] = inspect_json(node, numbers[user], user)
        return seen[user]

    def wait_for(user, **expected):
        wait_until(lambda: expected.items() <= inspect(user).items(), lambda: f"{expected}\n{seen[user]}", 180, 1)

    def processes_of(user):
        return subprocess.run(node.inside("pgrep", "-a", "-u", user), capture_output=True, text=True).stdout

    [line] = re.findall(r"^srun nccl-exporter run --daemon -- ", (ROOT / "docs/inspect.md").read_text(), re.MULTILINE)
    script = f"""#!/bin/sh
export PYTHONPATH=/mnt/packages MASTER_ADDR=node1 MASTER_PORT=$((29500 + SLURM_JOB_ID)) GLOO_SOCKET_IFNAME=node0
{line} sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 exec python3 train.py hang-$SLURM_JOB_ID'
"""
    seen, numbers = {}, {user: submit(node, "--nodes=2", script=script, user=user) for user in ("trainer", "visitor")}
    for user in numbers:
        wait_for(user, status="running", exit=0, unseen_ranks=[], world_size=2)
    node.path(f"/mnt/job/hang-{numbers['trainer']}").touch()
    wait_for("trainer", status="stalled", exit=1, suspect_ranks=[1], unseen_nodes=[])
    assert seen["trainer"]["ranks"][1]["line"] == "train.py:17 in load_batch"
    assert (len(seen["trainer"]["stacks"]), seen["trainer"]["stacks_withheld"]) == (2, None)
    theirs = inspect_json(node, numbers["trainer"], "visitor")
    assert (theirs["suspect_ranks"], theirs["stacks"]) == ([1], [])
    assert inspect("visitor")["status"] == "running"

    assert all("nccl_exporter serve" in processes_of(user) for user in numbers)
    run(*node.inside("scancel", numbers["trainer"]))
    wait_until(lambda: not processes_of("trainer"), lambda: processes_of("trainer"))
    assert inspect("visitor")["status"] == "running"
    node.path(f"/mnt/job/hang-{numbers['visitor']}.end").touch()
    wait_until(lambda: not processes_of("visitor"), lambda: processes_of("visitor"))
    assert "JobState=COMPLETED" in run(*node.inside("scontrol", "show", "job", numbers["visitor"]))
