"""The chart's responder. tests/cluster installs it."""

import pytest
from kubernetes_validate import validate

from nccl_exporter.commands import respond
from nccl_exporter.tokens import INSTALLED
from tests.deploy.test_chart import CHART, EVERYTHING, helm, mounted_at, render, the

ON = ("responder.enabled=true", "responder.prometheusUrl=http://prometheus:9090")
FILES = tuple(
    f"responder.configSecret.{key}={key}.yml" for key in ("name", "web", "nodes", "prometheus", "alertmanager")
)


def own(*settings):
    return [each for each in render(*ON, *settings) if each["metadata"]["name"].endswith("-responder")]


def test_it_is_off_by_default_and_changes_nothing_of_the_daemons():
    assert [each for each in render(*ON) if each not in own()] == render()


# `--reuse-values` leaves out the values that an earlier chart lacked.
@pytest.mark.parametrize("settings", [(), ("token=null", "responder.networkPolicy=null")])
def test_by_default_it_has_the_daemons_token_and_admits_only_the_monitoring_namespace(settings):
    volume = mounted_at(the("Deployment", own(*settings))["spec"]["template"]["spec"], INSTALLED)
    assert volume["secret"]["secretName"] == the("Secret", render(*ON, *settings))["metadata"]["name"]
    [rule] = the("NetworkPolicy", own(*settings))["spec"]["ingress"]
    assert rule["from"] == [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
    assert "NetworkPolicy" not in {each["kind"] for each in own("responder.networkPolicy.enabled=false")}


def test_with_everything_on_it_validates_and_the_program_takes_its_flags():
    settings = (*EVERYTHING, *FILES, "responder.actions={event,condition,delete-pod}", "responder.cluster=east")
    objects = own(
        *settings,
        "responder.alertmanagerUrl=http://a:9093",
        "responder.dryRun=true",
        "responder.budget.cluster=1000000",
    )
    for document in objects:
        if not document["apiVersion"].startswith("monitoring.coreos.com/"):
            validate(document, "1.34", strict=True)
    template = the("Deployment", objects)["spec"]["template"]
    args = respond.parser().parse_args(template["spec"]["containers"][0]["args"][1:])
    assert (args.in_all, args.is_dry_run, args.nodes_config) == (1_000_000, True, "/etc/nccl-responder/nodes.yml")
    assert template["spec"]["securityContext"]["runAsNonRoot"]

    daemons = [each for each in render(*ON, *settings) if not each["metadata"]["name"].endswith("-responder")]
    labels = template["metadata"]["labels"]
    assert the("DaemonSet", daemons)["spec"]["selector"]["matchLabels"] != labels
    assert {"podSelector": {"matchLabels": labels}} in the("NetworkPolicy", daemons)["spec"]["ingress"][0]["from"]


@pytest.mark.parametrize(
    ("settings", "granted"),
    [
        ((), set()),
        (("responder.actions={event}",), {"list pods", "get pods", "get namespaces", "create events"}),
        (("responder.actions={condition}",), {"list pods", "patch nodes/status"}),
        (("responder.actions={delete-pod}",), {"list pods", "get pods", "get namespaces", "delete pods", "get jobs", "get jobsets"}),
        (("responder.actions={delete-pod,condition}", "responder.dryRun=true"), {"list pods", "get pods", "get namespaces", "get jobs", "get jobsets"}),
    ],
)  # fmt: skip
def test_it_gets_only_the_rights_that_its_actions_need(settings, granted):
    rules = [(each["kind"], rule) for each in own(*settings) for rule in each.get("rules", ())]
    assert {f"{verb} {what}" for _, rule in rules for verb in rule["verbs"] for what in rule["resources"]} == granted
    assert {kind for kind, rule in rules if "list" in rule["verbs"]} <= {"Role"}
    assert the("Deployment", own(*settings))["spec"]["template"]["spec"]["automountServiceAccountToken"] == bool(
        granted
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["responder.enabled=true"], "prometheusUrl"),
        ([*ON, "responder.actions={requeue}"], "actions"),
        ([*ON, "responder.volume.sise=1Gi"], "sise"),
        ([*ON, "tls.secretName=tls"], "configSecret.nodes"),
        ([*ON, "responder.configSecret.web=web.yml"], "needs a name"),
    ],
)
def test_a_wrong_value_is_refused_by_name(settings, message):
    done = helm("template", "x", CHART, settings=settings)
    assert (done.returncode != 0, message in done.stderr) == (True, True), done.stderr
