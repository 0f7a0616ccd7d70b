"""The responder on a real Slurm, behind a real Prometheus and Alertmanager with the shipped timings."""

import json
import os
import re
import shlex
import time

import pytest

from lab.daemon import Daemon
from lab.prometheus import Alertmanager, Prometheus
from lab.responder import Responder, with_responder
from lab.servers import free_port, wait_until
from nccl_exporter.responder.actions.slurm import Slurm
from nccl_exporter.responder.records import Action
from tests.cluster.images import ROOT, WHEELS, run
from tests.cluster.slurm import as_the_unit, as_user, inspect_json, start_slurm, submit
from tests.cluster.tenant import IN_A_STACK, READ_ALL
from tests.support.inspected import stalled
from tests.support.responding import break_port, responding
from tests.support.slurm_commands import OPTED_IN

pytestmark = pytest.mark.cluster

BATCH = """#!/bin/sh
export PYTHONPATH=$PYTHONPATH:/mnt/packages MASTER_ADDR=node1 MASTER_PORT=$((29500 + SLURM_JOB_ID)) GLOO_SOCKET_IFNAME=node0
attempt=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
echo "run $attempt"
srun --output=$attempt.log sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 exec python3 train.py hang-'$attempt
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_slurm(tmp_path_factory.mktemp("slurm")) as sandbox:
        yield sandbox


def field(node, job, name):
    return run(*node.inside("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:0")).strip()


def install_responder(node):
    """Gives its program."""
    offline = "PYTHON=/usr/bin/python3", "PIP_NO_INDEX=1", f"PIP_FIND_LINKS={WHEELS}"
    run(*node.inside("env", *offline, ROOT / "deploy/systemd/install.sh", "responder"))
    unit = node.path("/etc/systemd/system/nccl-responder.service").read_text()
    [program] = re.findall(r"^ExecStart=(\S+) respond", unit, re.MULTILINE)
    return program


def test_a_hung_job_that_opted_in_is_requeued_and_no_other_is_touched(node, tmp_path):
    def start(*options):
        return submit(node, "--nodes=2", *options, script=BATCH)

    def trains(job, attempt=0):
        return "step 5 " in node.path(f"/mnt/job/{job}-{attempt}.log").read_text()

    program = install_responder(node)
    port, route = free_port(), {"receiver": "nobody", "group_by": ["..."], "routes": []}
    routes = with_responder({"route": route, "receivers": [{"name": "nobody"}]}, f"http://127.0.0.1:{port}")
    with (
        Daemon(collectors=("logs", "processes", "probe", "stacks", "slurm"), command=as_the_unit(node)) as daemon,
        Alertmanager(routes) as alertmanager,
        Prometheus(
            [f"127.0.0.1:{daemon.port}"], alertmanager=alertmanager, scrape="15s", evaluation="10s"
        ) as prometheus,
        # As root: only a Slurm with an accounting database can give another user the right.
        Responder(prometheus.url, tmp_path, "--actions=requeue", port=port, command=node.inside(program)) as responder,
    ):
        willing, unwilling = start("--account=physics", f"--comment={OPTED_IN}"), start("--account=physics")
        wait_until(lambda: trains(willing) and trains(unwilling), "the jobs", 180)
        name = f"--export=ALL,NCCL_EXPORTER_JOB=slurm-{willing}"
        namesakes = start("--account=physics", f"--comment={OPTED_IN}", name), start("--account=rival", name)
        wait_until(lambda: all(map(trains, namesakes)), "the jobs that take the name", 180)

        hung_at = time.time()
        for job in (willing, unwilling, namesakes[1]):
            node.path(f"/mnt/job/hang-{job}-0").touch()
        wait_until(lambda: trains(willing, attempt=1), lambda: f"a restart\n{responder.log}", 240)
        seconds = time.time() - hung_at
        print(f"\nSlurm: training again {seconds:.0f} s after the hang")
        assert seconds < 120
        for run_number, suffix in enumerate(("", ".restart1")):
            assert f"run {willing}-{run_number}" in node.path(f"/mnt/job/slurm-{willing}.out{suffix}").read_text()

        found = responder.wait_for(
            lambda found: len(found) == 3 and all(each["actions"] for each in found), "all three"
        )
        results = {each["scheduler_job"]: [act["result"] for act in each["actions"]] for each in found}
        expected = {willing: ["done"], unwilling: ["refused"], namesakes[1]: ["refused"]}
        assert results == {f"Slurm job {job}": result for job, result in expected.items()}, found
        responder.wait_for(lambda found: "stopped_by_responder" in str(found), "the outcome")
        others = [(field(node, job, "State"), field(node, job, "RestartCnt")) for job in (unwilling, *namesakes)]
        assert others == [("RUNNING", "0")] * 3
    run(*node.inside("scancel", willing, unwilling, *namesakes))


def test_as_installed_root_and_the_responder_get_a_jobs_stacks_and_a_second_tenant_gets_none(node, tmp_path):
    token = node.path("/etc/nccl-exporter/token")
    first = token.read_text()
    token.unlink()  # The responder's machine works out the same one by itself.
    program = install_responder(node)
    assert token.read_text() == first
    run(*node.inside("install", "-d", "-o", "nccl-responder", "/run/incidents"))
    as_its_user = node.inside("setpriv", "--reuid=nccl-responder", "--regid=nccl-responder", "--init-groups", program)
    port, route = free_port(), {"receiver": "nobody", "group_by": ["..."], "routes": []}
    routes = with_responder({"route": route, "receivers": [{"name": "nobody"}]}, f"http://127.0.0.1:{port}")
    # In this private network the daemon can have its usual address.
    unit = "--web.listen-address=:10128"
    with (
        Daemon(unit, collectors=None, command=as_the_unit(node), port=10128) as daemon,
        Alertmanager(routes) as alertmanager,
        Prometheus(["127.0.0.1:10128"], alertmanager=alertmanager, scrape="15s", evaluation="10s") as prometheus,
        Responder(prometheus.url, "/run/incidents", port=port, command=as_its_user) as responder,
    ):
        job = submit(node, "--nodes=2", script=BATCH)
        wait_until(lambda: "step 5 " in node.path(f"/mnt/job/{job}-0.log").read_text(), "the job", 180)
        node.path(f"/mnt/job/hang-{job}-0").touch()
        responder.wait_for(bool, "the incident", 120)
        assert IN_A_STACK in responder.get("/incidents/1")
        assert IN_A_STACK in str(inspect_json(node, job, "root")["stacks"])
        theirs = inspect_json(node, job, "visitor")
        assert (theirs["suspect_ranks"], theirs["ranks"][1]["line"]) == ([1], "train.py:17 in load_batch")
        urls = [daemon.url + path for path in ("/", "/status", "/evidence", "/metrics")]
        urls += [
            responder.url + path for path in ("/", "/incidents/1", "/incidents/1/bundle.json.gz", "/api/incidents")
        ]
        answers = run(*as_user(node, "visitor"), "python3", "-c", READ_ALL, *urls)
        assert [status for status, _ in json.loads(answers).values()] == [200] * 4 + [401] * 4
        assert (IN_A_STACK in answers + str(theirs), first.strip() in daemon.log + responder.log) == (False, False)
    run(*node.inside("scancel", job))


@pytest.fixture
def respond(node, tmp_path, monkeypatch):
    """Acts on a real job, on simulated evidence: no port here can fail, and no rank need run."""
    for name in ("squeue", "sinfo", "scontrol", "scancel"):
        # The test's own commands find these too, from inside the sandbox.
        command = shlex.join(node.inside(f"/usr/bin/{name}"))
        script = f'[ "$(hostname)" != node1 ] || exec /usr/bin/{name} "$@"\nexec {command} "$@"'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def respond(number, *actions, strike=lambda job: job.halt(5)):
        wait_until(lambda: set(field(node, number, "State").split()) == {"RUNNING"}, "the job to start", 90)
        job = stalled(strike, start=time.time(), slurm_job=number, node_names=["node1", "node2"])
        with responding(job, tmp_path / number, dict.fromkeys(map(Action, actions), Slurm((), 5))) as scene:
            scene.page()
            scene.follow(30)
            return [(each.action, each.result, each.target) for each in scene.actions]

    return respond


def sleeper(node, *options, script="#!/bin/sh\nsleep 600\n"):
    return submit(node, f"--comment={OPTED_IN}", *options, script=script)


def test_only_one_task_of_an_array_is_requeued_and_a_heterogeneous_job_is_requeued_whole(node, respond):
    array = sleeper(node, "--array=0-1")
    assert respond(array, "requeue") == [("requeue", "done", f"job {array}_1")]
    assert [field(node, f"{array}_{task}", "RestartCnt") for task in (0, 1)] == ["0", "1"]
    leader = sleeper(node, script="#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\nsleep 600\n")
    assert respond(leader, "requeue") == [("requeue", "done", f"job {leader}")]
    assert field(node, leader, "RestartCnt").split() == ["1", "1"]
    wait_until(
        lambda: field(node, leader, "State").split() == ["RUNNING"] * 2,
        lambda: run(*node.inside("scontrol", "show", "job", leader)),
        60,
    )
    run(*node.inside("scancel", array, leader))


def test_a_node_that_broke_down_is_drained_and_a_job_that_cannot_be_requeued_is_cancelled(node, respond):
    job = sleeper(node, "--nodes=2", "--no-requeue")
    assert respond(job, "drain", "requeue", "cancel", strike=break_port) == [
        ("requeue", "refused", ""),
        ("drain", "done", "node node2"),
        ("cancel", "done", f"job {job}"),
    ]
    wait_until(lambda: field(node, job, "State") == "CANCELLED", "its end")
    reasons = run(*node.inside("sinfo", "--noheader", "--list-reasons", "--format=%N %E"))
    assert re.fullmatch(r"node2 nccl-exporter: mlx5_0 port 1 .+ \(incident 1\)\n", reasons), reasons
