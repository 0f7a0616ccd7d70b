import gzip
import json
from wsgiref.util import setup_testing_defaults

import pytest

from lab.daemon import Metrics
from nccl_exporter.events.probe import Frame, Stack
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
