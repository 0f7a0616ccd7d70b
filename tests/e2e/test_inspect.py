"""`inspect` over real sockets, against simulated nodes that are good and bad in every way."""

import asyncio
import base64
import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from lab.daemon import EXPORTER, Daemon
from lab.servers import free_port, wait_until
from lab.simulation.served import always, daemon_of, response, served
from nccl_exporter.cli import main
from tests.support.inspected import HOSTILE, running, stalled


@pytest.fixture(scope="module")
def job():
    return stalled(layout=(1, 1, 12))


@pytest.fixture
def inspect(capsys):
    def inspect(addresses, *words):
        status = main(["inspect", "--nodes", ",".join(addresses), *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out.startswith("{") else out or err

    return inspect


async def silent(*_):
    await asyncio.Event().wait()


async def dripping(_, writer):
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    while True:
        writer.write(b" ")
        await writer.drain()
        await asyncio.sleep(0.05)


async def endless(_, writer):
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    while True:
        writer.write(bytes(2**20))
        await writer.drain()


def edited(**changes):
    return lambda good: always(response(json.dumps(json.loads(good) | changes).encode()))


BAD_NODES = {
    "silent": (lambda _: silent, "no whole answer within 3 s"),
    "dripping": (lambda _: dripping, "no whole answer within 3 s"),
    "endless": (lambda _: endless, "its answer is too long"),
    "first release": (lambda _: always(response(b"not found\n", "404 Not Found")), "upgrade its daemon"),
    "stopped": (lambda _: always(response(b"", "503 Service Unavailable")), "has stopped working"),
    "redirect": (lambda _: always(b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n"), "status 302"),
    "not HTTP": (lambda _: always(b"SSH-2.0-OpenSSH\r\n\r\n"), "not HTTP"),
    "hangs up": (lambda _: always(b""), "closed the connection"),
    "cut off": (lambda good: always(response(good)[:-20]), "cut off"),
    "garbage": (lambda _: always(response(bytes(range(256)))), "not nccl-exporter's evidence"),
    "nested": (lambda _: always(response(b'{"a":' * 100_000)), "not nccl-exporter's evidence"),
    "wrong types": (edited(jobs=[{"training_job": 5}]), "not nccl-exporter's evidence"),
    "newer": (edited(schema_version=2), "of version 2"),
    "from the future": (
        lambda good: always(response(re.sub(rb'"started":\d[\d.]+', b'"started":1e11', good))),
        "in the future",
    ),
    "stale": (edited(age=25), "last look is over"),
}


def test_a_bad_node_is_out_of_sight_and_makes_no_suspect(job, inspect):
    """The node that holds the culprit is the bad one, under each of its addresses."""
    first, culprits, last = job.nodes
    bad = [make(culprits.evidence()) for make, _ in BAD_NODES.values()]
    with served([*bad, daemon_of(first), daemon_of(last)]) as addresses:
        status, report = inspect([*addresses, f"127.0.0.1:{free_port()}"], "llama", "--timeout=3s", "--format=json")
    assert (status, report["suspect_ranks"], report["suspect_nodes"]) == (1, [], [])
    assert report["unseen_ranks"] == [4, 5, 6, 7]
    expected = [*(words for _, words in BAD_NODES.values()), "nothing listens"]
    pairs = zip(expected, report["unseen_nodes"], strict=True)
    assert [(words, node) for words, node in pairs if words not in node["reason"]] == []


def test_with_every_node_the_suspect_is_named_and_saved(job, inspect, tmp_path):
    with served(map(daemon_of, job.nodes)) as addresses:
        status, text = inspect(addresses, "research/llama", "--save", tmp_path / "b.json.gz")
    assert (status, text.splitlines()[0]) == (1, "STALLED research/llama: rank 5 on llama-node-1 is stuck")
    assert main(["analyze", str(tmp_path)]) == 1


def test_jobs_are_listed_without_a_name_and_for_an_unknown_one(job, inspect):
    with served(map(daemon_of, [*running(name="gpt").nodes, *job.nodes])) as addresses:
        status, text = inspect(addresses)
        assert status == 1
        assert [line.split()[:3] for line in text.splitlines()[1:]] == [
            ["research/llama", "stalled", "12/12"],
            ["research/gpt", "running", "8/8"],
        ]
        assert inspect(addresses, "gpt")[0] == inspect(addresses[:2])[0] == 0
        assert inspect(addresses, "lama") == (
            2,
            "nccl-exporter inspect: no job lama is in sight. Known jobs:\n  research/llama (stalled)\n  research/gpt (running)\n",
        )


def test_a_job_that_is_mostly_out_of_sight_does_not_look_healthy(inspect):
    with served([daemon_of(stalled(layout=(1, 1, 8), per_node=1).nodes[5])]) as addresses:
        status, report = inspect(addresses, "llama", "--format=json")
        assert (status, report["status"], report["failed"], inspect(addresses)[0]) == (2, "unknown", None, 2)


def test_when_no_node_answers_it_cannot_tell(inspect):
    status, error = inspect([f"127.0.0.1:{free_port()}"])
    assert (status, "no node answered" in error, "nothing listens" in error) == (2, True, True)


def test_a_terminal_gets_a_progress_bar_and_text_from_a_job_stays_text(job):
    hostile = [node.evidence().replace(b"next_batch", json.dumps(HOSTILE)[1:-1].encode()) for node in job.nodes]
    ours, theirs = pty.openpty()
    with served(always(response(body)) for body in hostile) as addresses:
        command = [EXPORTER, "inspect", "llama", "--nodes", ",".join(addresses)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    drawn = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while True:
            drawn += terminal.read(4096)
    assert (done.returncode, b"Asking nodes" in drawn, b"3/3" in drawn) == (1, True, True)
    assert "[bold]{{7*7}}" in done.stdout.decode()
    assert all(line.isprintable() for line in done.stdout.decode().split("\n"))


def test_the_daemon_has_an_off_switch(inspect):
    with Daemon("--no-web.evidence") as daemon:
        status, error = inspect([daemon.url])
    assert (status, "--no-web.evidence" in error) == (2, True)


def test_the_daemon_imports_none_of_the_libraries_of_inspect(inspect):
    with Daemon(env={"PYTHONPROFILEIMPORTTIME": "1"}) as daemon:
        assert inspect([daemon.url]) == (0, "No training job is in sight.\n")
        modules = {line.rpartition("|")[2].strip() for line in daemon.log.splitlines()}
    assert "nccl_exporter.outputs.evidence" in modules
    assert not modules & {"aiohttp", "jinja2", "ClusterShell", "rich", "nccl_exporter.inspection.whole_job"}


def test_tls_with_a_client_certificate(issued, inspect, tmp_path):
    def with_client(text):
        (tmp_path / "client.yml").write_text(text)
        return inspect([f"127.0.0.1:{port}"], "--nodes.config.file", tmp_path / "client.yml")

    keys = f"cert_file: {issued}/server.crt, key_file: {issued}/server.key, client_ca_file: {issued}/clients.crt"
    (tmp_path / "web.yml").write_text(f"tls_server_config: {{{keys}, client_auth_type: RequireAndVerifyClientCert}}")
    trust, own = f"ca_file: {issued}/server.crt", f"cert_file: {issued}/other.crt, key_file: {issued}/other.key"
    daemon = Daemon("--web.config.file", tmp_path / "web.yml", port=(port := free_port()))
    try:
        wait_until(lambda: "nothing listens" not in with_client("")[1], "the daemon")
        assert with_client(f"tls_config: {{{trust}, {own}}}")[0] == 0
        assert with_client(f"tls_config: {{{trust}, {own}, server_name: server}}")[0] == 0
        assert "not trusted" in with_client(f"tls_config: {{{trust}, {own}, server_name: another}}")[1]
        assert "not trusted" in with_client(f"tls_config: {{{own}}}")[1]
        assert "client certificate" in with_client(f"tls_config: {{{trust}}}")[1]
        assert "may need TLS" in with_client("")[1]
    finally:
        daemon.__exit__()


def test_basic_authentication_reaches_a_proxy_in_front_of_the_daemon(job, inspect, tmp_path):
    async def proxy(request, writer):
        is_known = request.headers.get("Authorization") == f"Basic {base64.b64encode(b'ops:s3cret').decode()}"
        writer.write(response(job.nodes[1].evidence()) if is_known else response(b"", "401 Unauthorized"))

    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    (tmp_path / "client.yml").write_text("basic_auth: {username: ops, password_file: password}")
    with served([proxy]) as addresses:
        assert "user name and password" in inspect(addresses)[1]
        assert inspect(addresses, "llama", "--nodes.config.file", tmp_path / "client.yml")[0] == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (always(response(b"<html>")), "its answer is not Prometheus's"),
        (always(response(b"", "401 Unauthorized")), "user name and password"),
        (always(response(b'{"data":{"result":[]}}')), "has scraped no nccl-exporter"),
    ],
)
def test_a_wrong_prometheus_is_told_in_one_line_without_its_password(answer, message, capsys):
    with served([answer]) as [address]:
        assert main(["inspect", "llama", f"--prometheus=http://ops:s3cret@{address}"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert (message in line, "s3cret" in line) == (True, False), line
