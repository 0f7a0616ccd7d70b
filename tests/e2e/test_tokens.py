"""Who gets a job's stacks from a real daemon. Each user here is a home folder."""

import base64
import json
import os
import subprocess
import urllib.request
import uuid
from types import SimpleNamespace

import pytest

from lab.daemon import EXPORTER, Daemon
from lab.hung_job import PRIVATE_FRAME, hung_job
from lab.servers import fetch, free_port, wait_until
from lab.simulation.served import response, served
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.outputs.tls import load_web_config
from nccl_exporter.tokens import Token
from tests.support.inspected import stalled
from tests.support.ranks import Node
from tests.support.routes import serving
from tests.support.tls import client, get

TOKEN = "a-token-of-enough-characters"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    home, job, other = tmp_path_factory.mktemp("owner"), uuid.uuid4().hex, uuid.uuid4().hex
    env = {"HOME": str(home)}
    with (
        Daemon("--stall.after=3s", "--processes.own-user", collectors=("processes", "probe"), env=env) as daemon,
        hung_job(job),
        hung_job(other),
    ):
        stalled_states = {0: "waiting", 1: "stuck"}
        daemon.wait_for(lambda seen: seen.states(job) == seen.states(other) == stalled_states, "both stalls", 120)
        token = (home / ".config/nccl-exporter/token").read_text().strip()
        yield SimpleNamespace(daemon=daemon, url=daemon.url, home=home, job=job, other=other, token=token)


def call(*words, home, **env):
    done = subprocess.run(
        [EXPORTER, *map(str, words)], capture_output=True, text=True, env=os.environ | {"HOME": str(home)} | env
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize("route", ["/evidence", "/evidence?job={}", "/status", "/", "/metrics"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer "}, {"Nccl-Exporter-Proof": "0" * 64 + " é"}])
def test_no_route_shows_a_stranger_more_code_than_the_metrics_do(node, route, headers):
    page = fetch(urllib.request.Request(node.url + route.format(node.job), headers=headers))
    shown = [word for word in ("load_batch", PRIVATE_FRAME, "await_gradients", node.token) if word in page]
    assert shown == ["load_batch"]


def test_a_stranger_is_told_the_rank_its_line_and_how_to_get_the_stacks(node, tmp_path):
    report = call("inspect", node.job, "--nodes", node.url, home=tmp_path)
    assert [words in report for words in ("rank 1 on", "in load_batch", "--token-file")] == [True] * 3, report
    assert (PRIVATE_FRAME in report, "pid" in report) == (False, False)


def test_the_daemons_own_user_needs_no_step_and_the_token_goes_nowhere(node, tmp_path):
    report = call("inspect", node.job, "--nodes", node.url, "--save", tmp_path / "bundle", home=node.home)
    status = call("status", "--format=json", f"--web.listen-address=127.0.0.1:{node.daemon.port}", home=node.home)
    bundle = (tmp_path / "bundle").read_text()
    assert (PRIVATE_FRAME in report, PRIVATE_FRAME in bundle, "--token-file" in report) == (True, True, False)
    assert "await_gradients" in status
    assert node.token not in report + status + bundle + node.daemon.log
    assert node.other not in bundle
    assert (node.home / ".config/nccl-exporter/token").stat().st_mode & 0o777 == 0o600


def test_a_token_can_be_named_as_people_save_it_or_sent_as_a_bearer(node, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf " + node.token.encode() + b"\r\n")
    inspect = "inspect", node.job, "--nodes", node.url
    assert PRIVATE_FRAME in call(*inspect, "--token-file", tmp_path / "token", home=tmp_path)
    request = urllib.request.Request(f"{node.url}/evidence", headers={"Authorization": f"Bearer {node.token}"})
    assert PRIVATE_FRAME in fetch(request)
    (tmp_path / "token").write_text("hunter2")
    refusal = call(*inspect, "--token-file", tmp_path / "token", home=tmp_path)
    assert ("16 to" in refusal, "hunter2" in refusal) == (True, False)


def test_a_tenant_that_poses_as_a_node_gets_nothing_that_opens_a_real_one(node):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{node.url}/evidence") as real:
        challenge, heard = real.headers["Nccl-Exporter-Challenge"], []

    async def impostor(request, writer):
        heard.append(request.headers)
        answer = response(stalled().nodes[0].evidence())
        writer.write(answer.replace(b"\r\n", f"\r\nNccl-Exporter-Challenge: {challenge}\r\n".encode(), 1))

    with served([impostor]) as [address]:
        call("inspect", node.job, "--nodes", address, home=node.home)
    assert ("Nccl-Exporter-Proof" in heard[-1], node.token in str(heard)) == (True, False)
    assert PRIVATE_FRAME not in fetch(urllib.request.Request(f"{node.url}/evidence", headers=heard[-1]))


def test_a_jobs_own_daemon_is_private_to_its_user(tmp_path):
    job, address = uuid.uuid4().hex, f"127.0.0.1:{free_port()}"
    settings = {"WEB_LISTEN_ADDRESS": address, "STALL_AFTER": "3s"}
    settings |= {
        f"COLLECTOR_{name}": "false" for name in ("NVML", "KUBERNETES", "SLURM", "INFINIBAND", "LOGS", "STACKS")
    }
    env = {f"NCCL_EXPORTER_{name}": value for name, value in settings.items()}
    with hung_job(job, (EXPORTER, "run", "--daemon", "--"), env | {"HOME": str(tmp_path), "NCCL_EXPORTER_PROBE": "1"}):
        inspect = "inspect", job, "--nodes", address
        wait_until(lambda: "is stuck" in call(*inspect, home=tmp_path), "the stall", 120, 2)
        assert PRIVATE_FRAME in call(*inspect, home=tmp_path)
        assert PRIVATE_FRAME not in call(*inspect, home=tmp_path / "another")


def stalled_pods():
    node = Node()
    pod = "0f0e0d0c-0000-4000-8000-000000000001"
    node.apply(PodsSeen((Pod(pod, "team", "llama-0"),)))
    waiter, culprit = node.launch(2, pod_uid=pod)
    node.tick(5)
    waiter.wait(), culprit.pause()
    node.tick(12)
    return node


def test_a_client_certificate_counts_as_the_token(issued, tmp_path):
    keys = f"cert_file: {issued}/server.crt, key_file: {issued}/server.key, client_ca_file: {issued}/clients.crt"
    (tmp_path / "web.yml").write_text(f"tls_server_config: {{{keys}, client_auth_type: VerifyClientCertIfGiven}}")
    with serving(stalled_pods(), tls=load_web_config(str(tmp_path / "web.yml"))) as port:
        seen = [get(port, "/evidence", client(issued, name))[1] for name in (None, "other")]
    assert [bool(json.loads(each)["jobs"][0]["stacks"]) for each in seen] == [False, True]


def test_whoever_may_read_the_charts_secret_needs_no_step(tmp_path):
    kubectl = tmp_path / "kubectl"
    kubectl.write_text(
        f'#!/bin/sh\ncase "$*" in *--all-namespaces) echo {base64.b64encode(TOKEN.encode()).decode()};; esac'
    )
    with serving(stalled_pods(), tokens=[Token(TOKEN.encode(), "a test")]) as port:
        inspect = "inspect", "llama", "--format=json", "--nodes", f"127.0.0.1:{port}"
        without = json.loads(call(*inspect, home=tmp_path, PATH=str(tmp_path)))
        kubectl.chmod(0o755)
        with_secret = json.loads(call(*inspect, home=tmp_path, PATH=str(tmp_path)))
    assert (without["stacks"], "--token-file" in without["stacks_withheld"]) == ([], True)
    assert (len(with_secret["stacks"]), with_secret["stacks_withheld"]) == (2, None)
