import gzip
import json
import zlib
from collections import Counter
from wsgiref.util import setup_testing_defaults

import pytest

from lab.daemon import Metrics
from nccl_exporter.events.probe import Frame, Stack
from nccl_exporter.inspection import wire
from nccl_exporter.outputs import routes as routes_module
from nccl_exporter.outputs.metrics import exposition
from nccl_exporter.outputs.render_cache import RenderCache
from nccl_exporter.outputs.routes import Routes
from nccl_exporter.outputs.status import print_status
from nccl_exporter.outputs.summary import summarise
from tests.support.ranks import Node

HOSTILE = '<script>[bold]"\\\n\x1b[2J'


@pytest.fixture
def node():
    node = Node()
    waiter, culprit = node.launch(2, world=4, job=HOSTILE)
    node.tick(5)
    waiter.wait(), culprit.pause(Stack(frames=(Frame(HOSTILE, HOSTILE, 1),), words=("sleep",)))
    node.tick(12)
    return node


def get(node, path, age=0, **environ):
    environ["PATH_INFO"] = path
    setup_testing_defaults(environ)
    answers = []
    routes = Routes(lambda: node.snapshot, clock=lambda: node.mono + age)
    body = b"".join(routes(environ, lambda status, headers: answers.append((int(status[:3]), dict(headers)))))
    return *answers[0], body


def test_metrics_come_as_text_or_openmetrics_and_gzipped(node):
    _, _, text = get(node, "/metrics")
    assert Metrics(text.decode()).by("training_job", "nccl_world_size") == {'<script>[bold]"\\ ?[2J': 4}
    _, headers, body = get(
        node, "/metrics", HTTP_ACCEPT="application/openmetrics-text;version=1.0.0", HTTP_ACCEPT_ENCODING="gzip"
    )
    assert headers["Content-Type"].startswith("application/openmetrics-text")
    assert gzip.decompress(body).endswith(b"# EOF\n")


def test_text_from_a_job_stays_text_on_the_page_and_in_the_terminal(node, capsys):
    page = get(node, "/")[2].decode()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    print_status(summarise(node.snapshot))
    printed = capsys.readouterr().out
    assert "<script>[bold]" in printed
    assert "\x1b" not in printed
    assert "Partial view: this node holds 2 of 4 ranks" in printed


def test_status_is_json(node):
    (job,) = json.loads(get(node, "/status")[2])["jobs"]
    assert (job["suspect_ranks"], job["ranks"][0]["waiting_in"]) == ([1], "all_reduce 6 of group 0")


@pytest.mark.parametrize("path", ["/healthz", "/metrics", "/evidence"])
def test_nothing_old_is_served_once_the_state_loop_has_stopped(node, path):
    assert (get(node, path, age=29)[0], get(node, path, age=31)[0]) == (200, 503)


def test_other_requests_are_refused(node):
    assert (get(node, "/nowhere")[0], get(node, "/metrics", REQUEST_METHOD="POST")[0]) == (404, 405)


def test_evidence_is_of_every_job_or_of_the_one_asked_for(node):
    node.launch(1, job="gpt")
    node.tick()

    def jobs(query):
        return [job["training_job"] for job in json.loads(get(node, "/evidence", QUERY_STRING=query)[2])["jobs"]]

    assert (len(jobs("")), jobs("job=gpt"), jobs("job=gp")) == (2, ["gpt"], [])


def ask(routes, path, **environ):
    setup_testing_defaults(environ)
    return b"".join(routes(environ | {"PATH_INFO": path}, lambda *_: None))


def test_a_snapshot_is_rendered_once_however_it_is_asked_for(node, monkeypatch):
    calls = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *words, **more: calls.update([name]) or real(*words, **more))

    count(exposition, "samples"), count(routes_module, "summarise"), count(wire, "_as_sent")
    routes = Routes(lambda: node.snapshot, clock=lambda: node.mono)
    for renders in (1, 2):
        for number in range(20):
            ask(routes, "/metrics", HTTP_ACCEPT=f"text/plain;version=1.0.{number}", QUERY_STRING=f"x={number}")
            ask(routes, "/status")
            ask(routes, "/evidence", QUERY_STRING=f"x={number}")
        assert calls == dict.fromkeys(("samples", "summarise", "_as_sent"), renders)
        node.tick()


def test_what_was_slow_to_render_outlives_its_snapshot_but_not_for_long(node):
    cache = RenderCache(lambda: node.snapshot, lambda: node.mono)
    cache.get("page", lambda: node.tick(1) or "old")
    seen = []
    for _ in range(4):
        cache.refresh()
        seen.append(cache.get("page", lambda: "new"))
        node.tick()
    assert seen == ["old", "old", "old", "new"]


@pytest.mark.parametrize("encoding", ["gzip", ""])
def test_the_nodes_time_is_fresh_in_a_scrape_that_was_kept(node, encoding):
    age = 0
    routes = Routes(lambda: node.snapshot, clock=lambda: node.mono + age)
    for age in (0, 0.75):
        body = ask(routes, "/metrics", HTTP_ACCEPT_ENCODING=encoding)
        text = (zlib.decompress(body, 31) if encoding else body).decode()
        assert Metrics(text).value("nccl_exporter_time_seconds") == node.now.wall + age
