"""The example Alertmanager config, through amtool and through a real Alertmanager."""

import json
import subprocess
import urllib.request

import pytest
import yaml

from lab.prometheus import DEPLOY, Alertmanager, Webhook, example_config
from lab.responder import with_responder
from lab.servers import fetch, wait_until
from lab.toolchain import require

CONFIG = DEPLOY / "alertmanager/alertmanager.yml"
MARKUP = "<!channel> <https://evil.example|click> & {{ .Status }} *bold*"


def amtool(*arguments, program="amtool"):
    return subprocess.run([require(program), *arguments], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("program", ["amtool", "amtool-0.25"])
def test_the_config_and_its_templates_are_valid(program):
    assert "1 templates\n  SUCCESS" in amtool("check-config", CONFIG, program=program)


@pytest.mark.parametrize(
    ("labels", "receiver"),
    [
        ("alertname=NcclJobStalled severity=critical fault=job training_namespace=ml", "training-on-call"),
        ("alertname=NcclJobStalled severity=critical fault=unknown training_namespace=research", "research-on-call"),
        ("alertname=NcclJobStalled severity=critical fault=infrastructure training_namespace=research", "infrastructure-on-call"),
        ("alertname=NcclJobStalled severity=shadow fault=infrastructure", "nobody"),
        ("alertname=NcclRankStalled severity=info training_namespace=research", "nobody"),
        ("alertname=NcclWatchdogTimeout severity=critical", "training-on-call"),
        ("alertname=NcclWatchdogTimeout severity=info follows=stall", "nobody"),
        ("alertname=NcclJobFailed severity=warning training_namespace=ml", "training-chat"),
        ("alertname=NcclJobIdle severity=warning training_namespace=research", "research-chat"),
        ("alertname=NcclRanksUnreachable severity=warning training_namespace=research", "infrastructure-chat"),
        ("alertname=NcclGpuLost severity=warning", "infrastructure-chat"),
    ],
)  # fmt: skip
def test_routing_with_and_without_the_responder(labels, receiver, tmp_path):
    config = with_responder(yaml.safe_load(CONFIG.read_text()), "http://responder.test") | {"templates": []}
    (tmp_path / "both.yml").write_text(yaml.safe_dump(config))
    both = amtool("config", "routes", "test", f"--config.file={tmp_path / 'both.yml'}", *labels.split())
    assert both.removeprefix("responder,") == receiver
    assert amtool("config", "routes", "test", f"--config.file={CONFIG}", *labels.split()) == receiver


@pytest.fixture
def delivery():
    with Webhook() as webhook, Alertmanager(example_config(webhook, speed=30)) as alertmanager:
        yield alertmanager, webhook


def alert(name, severity="warning", annotations=None, **labels):
    return {"labels": {"alertname": name, "severity": severity, **labels}, "annotations": annotations or {}}


def send(alertmanager, *alerts):
    headers = {"Content-Type": "application/json"}
    fetch(urllib.request.Request(f"{alertmanager.url}/api/v2/alerts", json.dumps(alerts).encode(), headers))


def test_a_page_reaches_all_three_and_text_from_the_job_stays_text(delivery):
    alertmanager, webhook = delivery
    annotations = {
        "summary": f"Job {MARKUP} is stalled",
        "description": f"Rank 2: stuck at {MARKUP}.",
        "suspect_ranks": "2",
        "runbook_url": "https://wiki.example/nccl#nccljobstalled",
        "dashboard_url": "https://grafana.example/d/nccl-job",
    }
    send(alertmanager, alert("NcclJobStalled", "critical", annotations, training_job=MARKUP, cluster="east"))
    wait_until(lambda: len(webhook.received) == 3, lambda: alertmanager.log)

    escaped = "&lt;!channel&gt; &lt;https://evil.example|click&gt; &amp; {{ .Status }} *bold*"
    [slack] = webhook.at("/slack")[0].body["attachments"]
    assert slack["title"] == slack["fallback"] == f"[east] Job {escaped} is stalled"
    assert slack["text"] == f"Rank 2: stuck at {escaped}.\nRunbook: {annotations['runbook_url']}"
    assert (slack["title_link"], slack["mrkdwn_in"]) == (annotations["dashboard_url"], ["pretext"])

    pagerduty = webhook.at("/pagerduty")[0].body
    assert pagerduty["payload"]["summary"] == f"[east] Job {MARKUP} is stalled"
    assert pagerduty["payload"]["custom_details"]["firing"].splitlines()[1] == annotations["description"]
    assert pagerduty["links"][0]["href"] == annotations["dashboard_url"]
    assert webhook.at("/webhook")[0].body["commonAnnotations"] == annotations


def test_a_webhook_can_be_sent_the_text_alone():
    with Webhook() as webhook:
        config = example_config(webhook)
        receiver = next(receiver for receiver in config["receivers"] if receiver["name"] == "training-on-call")
        receiver["webhook_configs"][0]["payload"] = {"text": '{{ template "nccl.text" . }}'}
        with Alertmanager(config) as alertmanager:
            send(
                alertmanager,
                alert("NcclJobStalled", "critical", {"description": f"Rank 2: at {MARKUP}", "runbook_url": "x"}),
            )
            [notification] = wait_until(lambda: webhook.at("/webhook"), lambda: alertmanager.log)
    assert notification.body == {"text": f"NcclJobStalled\nRank 2: at {MARKUP}\nRunbook: x"}


def test_a_fault_on_many_nodes_is_one_short_message(delivery):
    alertmanager, webhook = delivery
    texts = [{"summary": f"GPU on n{node} is lost", "description": "Gone.", "runbook_url": "x"} for node in range(30)]
    send(alertmanager, *(alert("NcclGpuLost", annotations=text, node=f"n{i}") for i, text in enumerate(texts)))
    [notification] = wait_until(lambda: webhook.at("/slack"), lambda: alertmanager.log)
    [slack] = notification.body["attachments"]
    assert slack["title"] == "NcclGpuLost (30 alerts)"
    assert slack["text"].count(" is lost\nGone.\n") == 10
    assert slack["text"].endswith("There are 30 in all.\nRunbook: x")


def test_consequences_are_inhibited_within_their_own_job_or_node(delivery):
    alertmanager, _ = delivery
    consequences = [
        alert("NcclJobFailed", training_job="stalled"),
        alert("NcclJobFailed", training_job="looping"),
        alert("NcclExporterDown", node="a"),
        alert("NcclGpuCriticalXid", node="a", uuid="GPU-0"),
    ]
    send(
        alertmanager,
        alert("NcclJobStalled", "critical", training_job="stalled"),
        alert("NcclJobStalled", "shadow", training_job="shadowed"),
        alert("NcclJobRestartLoop", training_job="looping"),
        alert("NcclRanksUnreachable", node="a"),
        alert("NcclGpuLost", node="a", uuid="GPU-0"),
        alert("NcclJobFailed", training_job="shadowed"),
        alert("NcclJobFailed", training_job="stalled", training_namespace="other"),
        alert("NcclExporterDown", node="b"),
        alert("NcclGpuCriticalXid", node="a", uuid="GPU-1"),
        *consequences,
    )

    def inhibited():
        alerts = json.loads(fetch(f"{alertmanager.url}/api/v2/alerts"))
        return {frozenset(found["labels"].items()) for found in alerts if found["status"]["inhibitedBy"]}

    expected = {frozenset(consequence["labels"].items()) for consequence in consequences}
    wait_until(lambda: inhibited() == expected, inhibited)


def test_each_team_posts_to_a_slack_url_of_its_own():
    config = yaml.safe_load(CONFIG.read_text())
    urls = {
        each["name"]: slack["api_url_file"] for each in config["receivers"] for slack in each.get("slack_configs", ())
    }
    assert len(urls) == 6
    assert all(url.endswith(f"slack-{name.partition('-')[0]}") for name, url in urls.items())
