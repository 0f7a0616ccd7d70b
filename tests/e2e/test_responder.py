"""The responder as a process, with a real Prometheus and its rules, on simulated nodes that keep real time."""

import asyncio
import gzip
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.daemon import EXPORTER
from lab.prometheus import Alertmanager, Prometheus, tuned_rules
from lab.responder import Responder, delivery
from lab.servers import fetch, fetch_bytes, free_port, wait_until
from lab.simulation.history import fill
from lab.simulation.real_time import in_real_time
from lab.simulation.served import response, served
from lab.toolchain import require, unavailable
from nccl_exporter.commands import respond
from nccl_exporter.events.base import JobKey
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.actions.silences import Silences
from nccl_exporter.responder.store import Store
from nccl_exporter.sources.remote.client import Client
from nccl_exporter.sources.remote.prometheus import Prometheus as PrometheusApi
from nccl_exporter.text import printable
from tests.support.inspected import running, stalled
from tests.support.slurm_commands import SlurmCommands

ODD_NAME = printable("""a"} or up{x="'; DROP TABLE incidents; -- <b>/é\\""")


@contextmanager
def cluster(folder, jobs, stalls, scrape="1s", speed=10):
    rules = tuned_rules(folder, speed=speed, confirm_seconds=3, responder_url="http://responder.test/")
    config = {"global": {"scrape_interval": scrape, "external_labels": {"cluster": "east"}}}
    with in_real_time(jobs) as addresses, Prometheus(addresses, rules=rules, config=config) as prometheus:
        wait_until(lambda: len(prometheus.alerts("NcclJobStalled")) == stalls, "the pages", 120, interval=1)
        yield prometheus


@contextmanager
def small_disk(folder):
    """Of 1 MiB, in a mount namespace. Gives the words that run a command there, and the disk's path from here."""
    folder.mkdir()
    script = 'mount -t tmpfs -o size=1m none "$0" && echo && exec sleep infinity'
    command = [require("unshare"), "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            if not holder.stdout.readline():
                unavailable("mount namespaces are not allowed here")
            inside = (require("nsenter"), f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials")
            yield inside, Path(f"/proc/{holder.pid}/root{folder}")
        finally:
            holder.kill()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    start = time.time() - 35
    jobs = [stalled(name=name, start=start) for name in ("llama", "other")]
    jobs += [
        stalled(name="odd", start=start, env={"NCCL_EXPORTER_JOB": ODD_NAME}),
        running(name="healthy", start=start),
    ]
    with cluster(tmp_path_factory.mktemp("rules"), jobs, stalls=3) as prometheus:
        yield SimpleNamespace(prometheus=prometheus, url=prometheus.url, jobs=jobs)


@pytest.fixture
def responder(shared, tmp_path):
    with Responder(shared.url, tmp_path / "data") as responder:
        yield responder


def test_many_deliveries_at_once_make_one_incident_whose_bundle_analyze_reads(responder, tmp_path):
    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(responder.post, [delivery("llama")] * 40)) == {
            (200, "research/llama: recorded: incident 1\n")
        }
    [incident] = responder.incidents()
    assert (incident["training_job"], incident["suspect_ranks"], incident["ended"]) == ("llama", [5], None)
    bundle = tmp_path / "bundle.json.gz"
    bundle.write_bytes(fetch_bytes(f"{responder.url}/incidents/1/bundle.json.gz"))
    assert json.loads(gzip.decompress(bundle.read_bytes()))["job"] == "research/llama"
    done = subprocess.run([EXPORTER, "analyze", bundle, "--format=json"], capture_output=True)
    assert (json.loads(done.stdout)["suspect_ranks"], json.loads(done.stdout)["stalled"]) == ([5], True)
    summary = subprocess.run([EXPORTER, "analyze", bundle], capture_output=True, text=True).stdout
    assert (summary[:8], "collective_timeout" in summary) == ("STALLED:", False)
    assert "may be missing" not in responder.get("/")
    responder.process.send_signal(signal.SIGTERM)
    assert (responder.process.wait(30), "Traceback" in responder.log) == (0, False)


def test_the_pages_link_leads_to_the_incident_whatever_the_job_is_called(shared, responder):
    [page] = [each for each in shared.prometheus.alerts("NcclJobStalled") if each["labels"]["training_job"] == ODD_NAME]
    [link] = re.findall(r"^Report: http://responder.test(\S+)$", page["annotations"]["description"], re.MULTILINE)
    assert (link.startswith("/incidents/"), "&since=" in link) == (True, True)
    with pytest.raises(OSError, match="404"):
        responder.get(link)
    assert responder.post(json.dumps({"alerts": [{"labels": page["labels"] | {"cluster": "east"}}]}).encode())[0] == 200
    assert "Rank 5 on odd-node-1 is stuck" in responder.get(link)
    assert [each["training_job"] for each in responder.incidents()] == [ODD_NAME]


def test_a_malformed_huge_or_forged_webhook_stores_nothing(responder):
    bodies = [
        (400, b""),
        (400, b"[]"),
        (400, b"\xff\xfe"),
        (400, delivery("llama")[:-9]),
        (400, b'{"alerts":[{"labels":{"training_job":7}}]}'),
        (400, b'{"x":' + b"[" * 100_000),
        (400, delivery("llama\n")),
        (400, delivery("x" * 5000)),
        (400, delivery(*map(str, range(2000)))),
        (413, delivery("llama") + b" " * 5 * 2**20),
        (200, delivery("healthy")),
        (200, delivery("nobody", '"} or nccl_job_paging_enabled{x!="', ".*")),
        (200, delivery("llama", namespace="another")),
        (200, delivery("research/llama", namespace="")),
        (200, delivery("llama", alertname="DiskFull")),
        (200, delivery("llama", status="resolved")),
    ]
    assert [responder.post(body)[0] for _, body in bodies] == [status for status, _ in bodies]
    assert responder.incidents() == []
    assert responder.scrape().by("result", "nccl_responder_webhooks_total") == {"malformed": 10, "ignored": 3, "unknown_job": 3, "recorded": 0, "retry": 0, "unauthorized": 0}  # fmt: skip
    assert "another/llama: unknown_job" in responder.log
    assert "Traceback" not in responder.log


def test_with_prometheus_down_it_asks_for_a_retry_and_still_shows_what_it_has(responder):
    responder.post(delivery("llama"))
    responder.__exit__()
    with Responder(f"http://127.0.0.1:{free_port()}", responder.folder) as blind:
        status, text = blind.post(delivery("other"))
        assert (status, "nothing listens on its port" in text) == (503, True)
        assert [each["outcome"] for each in blind.incidents()] == ["open"]
        assert blind.get("/healthz") == "ok\n"


def test_a_page_is_sent_again_while_prometheus_knows_no_node_of_the_cluster(shared, tmp_path):
    """`east` is only this Prometheus's external label, which pages have and series lack."""
    with Responder(shared.url, tmp_path, "--cluster=east") as responder:
        status, text = responder.post(delivery("llama").replace(b'"alertname"', b'"cluster":"east","alertname"'))
        assert (status, "cluster='east'" in text) == (503, True)
        assert "a page could not be recorded" in responder.get("/")


@contextmanager
def full_disk(folder, *, has_reserve=True):
    """It holds 100 incidents, of which one is open."""
    with small_disk(folder / "disk") as (inside, disk):
        with closing(Store(folder / "made")) as store:
            store.transact(lambda db: fill(db, 100, time.time()))
            if has_reserve:
                asyncio.run(store.delete(lambda db, most: None))
        shutil.copytree(folder / "made", disk, dirs_exist_ok=True)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(2**21))
        yield inside, disk


DIE_WHILE_PRUNING = """
import asyncio, os, pathlib, sys, time
from nccl_exporter.responder.store import Store
from nccl_exporter.responder.store.retention import Retention, prune

def die(db, most):
    db.execute("PRAGMA cache_size = 1")  # so that changes reach the file before the commit
    prune(db, Retention(1, 1), time.time(), most)
    os._exit(9)

asyncio.run(Store(pathlib.Path(sys.argv[1])).delete(die))
"""


@pytest.mark.parametrize("has_reserve", [True, False])
def test_a_crash_while_a_full_disk_is_pruned_damages_nothing(tmp_path, has_reserve):
    with full_disk(tmp_path, has_reserve=has_reserve) as (inside, disk):
        command = [*inside, sys.executable, "-c", DIE_WHILE_PRUNING, tmp_path / "disk"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 9 if has_reserve else "disk is full" in done.stderr
        shutil.copytree(disk, tmp_path / "after")
    with closing(Store(tmp_path / "after")) as store:
        assert store.transact(lambda db: db.execute("PRAGMA integrity_check").fetchall()) == [("ok",)]
        assert store.transact(lambda db: db.execute("SELECT count(*) FROM incidents").fetchone()) == (100,)


def test_a_full_disk_is_pruned(shared, tmp_path):
    with (
        full_disk(tmp_path) as (inside, _),
        Responder(
            shared.url, tmp_path / "disk", "--storage.retention.time=1s", command=(*inside, EXPORTER)
        ) as responder,
    ):
        responder.wait_for(lambda found: len(found) == 1, "all but the open incident to go")
        assert responder.post(delivery("llama"))[0] == 200


def test_a_damaged_table_is_not_healthy(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.transact(lambda db: fill(db, 5, time.time()))
        query = "SELECT rootpage FROM sqlite_schema WHERE name = 'incidents'"
        [page] = store.transact(lambda db: db.execute(query).fetchone())
    with store.path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"x" * 4096)
    with Responder("http://127.0.0.1:9", tmp_path) as responder, pytest.raises(OSError, match="503"):
        responder.get("/healthz")


def test_a_silence_in_the_alertmanager_that_prometheus_sends_to_is_found(tmp_path):
    def refusal(prometheus, urls=(), key=("ml", ODD_NAME)):
        silences = Silences(PrometheusApi(prometheus.url, Client(), 5), urls, Client(), None)
        try:
            return asyncio.run(silences.require_none(JobKey(*key)))
        except Refused as refused:
            return str(refused)

    def post(route, body):
        headers = {"Content-Type": "application/json"}
        fetch(urllib.request.Request(f"{alertmanager.url}/api/v2/{route}", json.dumps(body).encode(), headers))

    config = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
    not_found = {"alerting": {"alertmanagers": [{"file_sd_configs": [{"files": [str(tmp_path / "none.json")]}]}]}}
    with Alertmanager(config) as alertmanager, Prometheus(rules=[], alertmanager=alertmanager) as prometheus:
        wait_until(lambda: prometheus.api("alertmanagers")["activeAlertmanagers"], "its Alertmanager")
        assert "no Alertmanager has the page" in refusal(prometheus)
        labels = [
            {"alertname": "NcclJobStalled", "training_namespace": "ml", "training_job": name}
            for name in (ODD_NAME, "other")
        ]
        post("alerts", [{"labels": each} for each in labels])
        assert refusal(prometheus) is None
        matcher = {"name": "training_job", "value": ODD_NAME, "isRegex": False}
        times = {"startsAt": "2020-01-01T00:00:00Z", "endsAt": "2120-01-01T00:00:00Z"}
        post("silences", {"matchers": [matcher], "createdBy": "me", "comment": "debugging", **times})
        assert (refusal(prometheus), refusal(prometheus, key=("ml", "other"))) == (
            "the page is silenced in Alertmanager",
            None,
        )
        assert "nothing listens" in refusal(prometheus, [f"127.0.0.1:{free_port()}"])
        with Prometheus(rules=[], config=not_found) as lost:
            assert "found none of its Alertmanagers" in refusal(lost)
            assert "is silenced in" in refusal(lost, [f"127.0.0.1:{free_port()}", alertmanager.url])


def test_on_a_full_disk_it_starts_shows_what_it_has_and_asks_for_a_retry(shared, tmp_path):
    with small_disk(tmp_path / "disk") as (inside, disk):
        responder = Responder(shared.url, tmp_path / "disk", command=(*inside, EXPORTER))
        with responder:
            responder.post(delivery("llama"))
            with pytest.raises(OSError, match="No space"):
                (disk / "filler").write_bytes(bytes(2**21))
            assert responder.post(delivery("other"))[0] == 503
        with responder:
            assert responder.post(delivery("other")) == (503, "research/other: retry: the database failed: database or disk is full\n")  # fmt: skip
            assert "Rank 5 on llama-node-1" in responder.get("/incidents/1")
            assert responder.scrape().value("nccl_responder_storage_failing") == 1
            (disk / "filler").unlink()
            assert responder.post(delivery("other"))[0] == 200
            assert (len(responder.incidents()), responder.scrape().value("nccl_responder_storage_failing")) == (2, 0)


def test_nodes_that_cannot_see_ranks_do_not_show_that_the_job_is_gone(tmp_path):
    job = stalled()

    async def blind(request, writer):
        evidence = json.loads(job.nodes[0].evidence()) | {
            "jobs": [],
            "blind_spots": ["the processes collector is down"],
        }
        writer.write(response((job.nodes[0].scrape() if request.path == "/metrics" else json.dumps(evidence)).encode()))

    with served([blind]) as addresses, Prometheus(addresses, rules=[]) as prometheus:
        wait_until(lambda: prometheus.query("nccl_job_paging_enabled"), "a scrape")
        with Responder(prometheus.url, tmp_path) as responder:
            status, text = responder.post(delivery("llama"))
    assert (status, "the processes collector is down" in text) == (503, True)


def test_a_prometheus_of_several_clusters_needs_one_to_be_chosen(shared, tmp_path):
    targets = [(each["labels"]["instance"], {"cluster": name}) for name in ("east", "west") for each in shared.prometheus.api("targets")["activeTargets"]]  # fmt: skip
    with Prometheus(targets, rules=[]) as both:
        wait_until(lambda: len(both.query("nccl_exporter_build_info")) == len(targets), "the scrapes")
        with Responder(both.url, tmp_path) as responder:
            assert responder.post(delivery("llama")) == (503, "research/llama: retry: choose a cluster with --cluster: 'east', 'west'\n")  # fmt: skip
        with Responder(both.url, tmp_path, "--cluster=west") as responder:
            for name, count in (("east", 0), ("west", 1)):
                responder.post(delivery("llama").replace(b'"alertname"', b'"cluster":"%s","alertname"' % name.encode()))
                assert len(responder.incidents()) == count


def test_the_budget_holds_under_100_pages_at_once_and_through_a_crash(tmp_path):
    slurm, start = SlurmCommands(tmp_path / "bin"), time.time() - 35
    options = {"layout": (1, 1, 2), "start": start}
    jobs = [stalled(lambda job: job.halt(1), name=f"job{n}", slurm_job=str(n), **options) for n in range(1, 101)]
    for job in jobs:
        slurm.add(job)
    flags = "--actions=requeue", "--actions.cluster-budget=7", "--interval=6s", "--timeout=30s"

    def is_settled(incidents):
        return all(
            any("budget" in act["reason"] or act["result"] == "done" for act in each["actions"]) for each in incidents
        )

    with cluster(tmp_path, jobs, stalls=100, scrape="10s", speed=2) as prometheus:
        responder = Responder(prometheus.url, tmp_path / "data", *flags, env={"PATH": slurm.path})
        with responder, ThreadPoolExecutor(100) as pool:
            answers = pool.map(responder.post, [delivery(f"slurm-{job.slurm_job}") for job in jobs])
            assert {status for status, _ in answers} == {200}
            incidents = responder.wait_for(is_settled, "an action or a refusal for each", timeout=240)
        with responder:
            later = incidents[-1]["idle_gpu_hours"] + 2 * 30 / 3600
            incidents = responder.wait_for(lambda found: found[-1]["idle_gpu_hours"] > later, "more looks", timeout=120)
            assert responder.scrape().value("nccl_responder_budget_spent", scheduler_job="") == 1
    assert (len(incidents), len(slurm.calls), len({call[2] for call in slurm.calls})) == (100, 7, 7)
    assert Counter(act["result"] for each in incidents for act in each["actions"])["done"] == 7


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--actions=reboot", "'reboot' is not an action"),
        ("--actions=requeue,event", "one scheduler"),
        ("--actions=event", "need a pod with a service account"),
        ("--actions.job-budget=0", "above zero"),
        ("--storage.retention.size=lots", "not a size"),
        ("--storage.path=/dev/null/x", "cannot use /dev/null/x"),
        ("--web.config.file=/no/such.yml", "No such file"),
        ("--web.listen-address=no.such.host.invalid:1:", "not HOST:PORT"),
    ],
)
def test_a_wrong_setting_is_one_line_and_status_2(tmp_path, flag, message):
    command = Responder("http://127.0.0.1:9", tmp_path, flag).command
    done = subprocess.run(command, capture_output=True, text=True, env={})
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (2, 1, True), done.stderr


@pytest.mark.parametrize(
    ("words", "variable", "meant"),
    [
        (("respond", "--prometheus=p", "--storage.path=/dev/null/x"), "NCCL_RESPONDER_ACTIONS_DRYRUN", "NCCL_RESPONDER_ACTIONS_DRY_RUN"),
        (("respond", "--prometheus=p", "--storage.path=/dev/null/x"), "NCCL_RESPONDER_DRY_RUN", "NCCL_RESPONDER_ACTIONS_DRY_RUN"),
        (("respond", "--prometheus=p", "--storage.path=/dev/null/x"), "NCCL_RESPONDER_PORT_10129_TCP_ADDR", "cannot use /dev/null/x"),
        (("--web.config.file=/no/such.yml",), "NCCL_EXPORTER_STALL_AFTR", "NCCL_EXPORTER_STALL_AFTER"),
        (("--web.config.file=/no/such.yml",), "NCCL_EXPORTER_PROBE_PATH", "/no/such.yml"),
    ],
)  # fmt: skip
def test_a_misspelt_variable_is_refused_and_one_of_kubernetes_or_of_a_job_is_not(words, variable, meant):
    done = subprocess.run([EXPORTER, *words], capture_output=True, text=True, env={variable: "true"})
    assert (done.returncode, meant in done.stderr) == (2, True), done.stderr


def test_it_listens_on_loopback_even_where_the_daemons_variable_is_set(monkeypatch):
    monkeypatch.setenv("NCCL_EXPORTER_WEB_LISTEN_ADDRESS", ":10128")
    monkeypatch.setenv("NCCL_RESPONDER_PROMETHEUS", "http://p")
    args = respond.parser().parse_args(["--storage.path=x"])
    assert (args.address, args.prometheus, args.actions) == (("127.0.0.1", 10129), "http://p", ())
