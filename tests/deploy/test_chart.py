"""The Helm chart, rendered by the real Helm and checked against Kubernetes's schemas."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import validate

import nccl_exporter
from lab.prometheus import rule_files
from lab.toolchain import require
from nccl_exporter.tokens import INSTALLED

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/nccl-exporter"
PROFILES = ["minimal", "standard", "full"]
EVERYTHING = (
    "podMonitor.enabled=true",
    "prometheusRule.enabled=true",
    "networkPolicy.enabled=true",
    "networkPolicy.apiServerCIDRs={192.0.2.1/32}",
    "probe.admissionPolicy.enabled=true",
    "probe.admissionPolicy.timing=true",
    "tls.secretName=certificates",
    "stall.after=30s",
    "stall.max=10m",
)


def helm(*arguments, settings=()):
    command = [require("helm"), *arguments, *(f"--set={setting}" for setting in settings)]
    return subprocess.run(command, capture_output=True, text=True)


@functools.cache
def render(*settings, chart=CHART, kubernetes="1.34.0", flags=()):
    done = helm("template", "x", chart, f"--kube-version={kubernetes}", *flags, settings=settings)
    assert done.returncode == 0, done.stderr
    return [document for document in yaml.load_all(done.stdout, yaml.CSafeLoader) if document]


def the(kind, objects):
    (found,) = [document for document in objects if document["kind"] == kind]
    return found


def pod_of(*settings, **options):
    return the("DaemonSet", render(*settings, **options))["spec"]["template"]


def environment(pod):
    return {entry["name"]: entry.get("value", "node1") for entry in pod["spec"]["containers"][0]["env"]}


@pytest.mark.parametrize("profile", PROFILES)
def test_each_profile_lints_and_validates(profile):
    settings = (f"profile={profile}", *EVERYTHING)
    linted = helm("lint", "--strict", CHART, settings=settings)
    assert linted.returncode == 0, linted.stdout
    for document in render(*settings):
        if not document["apiVersion"].startswith("monitoring.coreos.com/"):
            validate(document, "1.34", strict=True)
    # The schemas do not notice a mount with no volume.
    spec = pod_of(*settings)["spec"]
    mounted = {mount["name"] for own in spec["containers"] + spec["initContainers"] for mount in own["volumeMounts"]}
    assert mounted == {volume["name"] for volume in spec["volumes"]}


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("minimal", (False, 65532, False, None, ["run"])),
        ("standard", (True, 0, False, ["SYS_PTRACE", "DAC_READ_SEARCH"], [])),
        ("full", (True, 0, True, None, [])),
    ],
)
def test_a_profile_grants_no_more_than_the_docs_say(profile, expected):
    spec = pod_of(f"profile={profile}")["spec"]
    (container,) = spec["containers"]
    context = container["securityContext"]
    writable = [mount["name"] for mount in container["volumeMounts"] if not mount["readOnly"]]
    added = context.get("capabilities", {}).get("add")
    assert (spec["hostPID"], context["runAsUser"], context.get("privileged", False), added, writable) == expected
    assert context["readOnlyRootFilesystem"]
    assert profile == "full" or context["capabilities"]["drop"] == ["ALL"]
    assert "hostNetwork" not in spec
    assert "nvidia.com/gpu" not in str(container["resources"])


def test_rbac_only_reads_pods_and_their_owners():
    assert the("ClusterRole", render())["rules"] == [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get"]},
        {"apiGroups": ["apps"], "resources": ["statefulsets"], "verbs": ["get"]},
    ]


def test_three_ways_to_reach_nvml():
    runtime, nri, gke = pod_of("nvml.runtimeClassName=nvidia"), pod_of("nvml.mode=nri"), pod_of("nvml.mode=gke")
    assert (runtime["spec"]["runtimeClassName"], environment(runtime)["NVIDIA_VISIBLE_DEVICES"]) == ("nvidia", "all")
    assert nri["metadata"]["annotations"]["nvidia.cdi.k8s.io/container.exporter"] == "management.nvidia.com/gpu=all"
    assert "runtimeClassName" not in nri["spec"]
    assert environment(gke)["NCCL_EXPORTER_NVML_LIBRARY"] == "/usr/local/nvidia/lib64/libnvidia-ml.so.1"
    assert gke["spec"]["containers"][0]["securityContext"]["privileged"]


def test_node_selection():
    assert pod_of("nvml.duringDriverUpgrade=wait")["spec"]["nodeSelector"]["nvidia.com/gpu.deploy.client"] == "true"
    assert "paused" not in str(pod_of("nvml.duringDriverUpgrade=stay"))
    assert "affinity" not in pod_of("gpuNodeLabels=null", "nvml.mode=none")["spec"]
    assert "paused-for-driver-upgrade" in str(pod_of("gpuNodeLabels=null")["spec"]["affinity"])


def test_an_old_kubernetes_gets_apparmor_as_an_annotation():
    daemon_set = the("DaemonSet", render(kubernetes="1.27.0"))
    validate(daemon_set, "1.27", strict=True)
    annotations = daemon_set["spec"]["template"]["metadata"]["annotations"]
    assert annotations["container.apparmor.security.beta.kubernetes.io/exporter"] == "unconfined"


def test_the_operators_objects_come_with_its_crds_and_replace_the_scrape_annotations():
    flags = tuple(f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule"))
    extra = {document["kind"] for document in render(flags=flags)} - {document["kind"] for document in render()}
    assert extra == {"PodMonitor", "PrometheusRule"}
    assert "prometheus.io/scrape" in pod_of()["metadata"]["annotations"]
    assert "prometheus.io/scrape" not in pod_of(flags=flags)["metadata"]["annotations"]


def test_a_packaged_chart_holds_the_repositorys_rules_and_dashboards(tmp_path):
    assert helm("package", CHART, "--destination", tmp_path).returncode == 0
    package = tmp_path / f"nccl-exporter-{nccl_exporter.__version__}.tgz"
    objects = render("prometheusRule.enabled=true", "dashboards.enabled=true", chart=package)
    groups = [group for path in rule_files() for group in yaml.safe_load(path.read_text())["groups"]]
    installed = the("PrometheusRule", objects)
    for alert in (rule for group in groups for rule in group["rules"] if "alert" in rule):
        alert["labels"].setdefault("namespace", installed["metadata"]["namespace"])
    assert installed["spec"]["groups"] == groups
    maps = [document for document in objects if "grafana_dashboard" in document["metadata"]["labels"]]
    shipped = [json.loads(text) for config_map in maps for text in config_map["data"].values()]
    sources = [json.loads(path.read_text()) for path in (ROOT / "grafana/dashboards").glob("*.json")]
    assert {dashboard["uid"]: dashboard for dashboard in shipped} == {source["uid"]: source for source in sources}
    assert pod_of(chart=package)["spec"]["containers"][0]["image"].endswith(f":{nccl_exporter.__version__}")


def test_values_override_the_rules_settings(tmp_path):
    overrides = ["shadow_mode=1", "timeout_ratio=0.25", "unread_log_bytes=1073741824", "grafana_url=https://g.test/"]
    objects = render("prometheusRule.enabled=true", *(f"prometheusRule.settings.{own}" for own in overrides))
    spec = the("PrometheusRule", objects)["spec"]
    rules = {rule.get("record"): rule for group in spec["groups"] for rule in group["rules"]}
    assert rules["nccl_setting:shadow_mode"]["expr"] == "vector(1)"
    assert rules["nccl_setting:timeout_ratio"]["expr"] == "vector(0.25)"
    assert rules["nccl_setting:grafana_url"]["labels"] == {"url": "https://g.test"}
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    subprocess.run([require("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)


def test_a_network_policy_with_no_sources_admits_nobody():
    policy = the("NetworkPolicy", render("networkPolicy.enabled=true", flags=("--set-json=networkPolicy.from=[]",)))
    assert "ingress" not in policy["spec"]
    assert "Ingress" in policy["spec"]["policyTypes"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["profile=maximal"], "profile"),
        (["podMonitor.enable=true"], "enable"),
        (["stall.after=soon"], "after"),
        (["profile=minimal", "nvml.mode=gke"], "privileged"),
        (["tls.requireClientCertificate=true"], "tls.secretName"),
        (["prometheusRule.enabled=true", "prometheusRule.settings.shadow=1"], "shadow_mode"),
        (["prometheusRule.enabled=true", "prometheusRule.settings.confirm_seconds=30s"], "confirm_seconds"),
    ],
)
def test_a_wrong_value_is_refused_by_name(settings, message):
    done = helm("template", "x", CHART, settings=settings)
    assert done.returncode != 0
    assert message in done.stderr


def test_the_manifest_is_what_the_chart_renders(tmp_path):
    script, fresh = ROOT / "deploy/kubernetes/render.sh", tmp_path / "fresh.yaml"
    subprocess.run([script, fresh], env=os.environ | {"HELM": str(require("helm"))}, check=True)
    assert script.with_name("nccl-exporter.yaml").read_text() == fresh.read_text(), f"run {script}"
    for document in yaml.safe_load_all(fresh.read_text()):
        validate(document, "1.30", strict=True)


def test_every_alert_has_a_namespace_and_each_namespace_can_have_its_route():
    hook = "alertmanagerConfig.receivers.research.webhookConfigs[0].url=http://pager.test"
    objects = render("prometheusRule.enabled=true", hook, flags=("--namespace=monitoring",))
    rules = [rule for group in the("PrometheusRule", objects)["spec"]["groups"] for rule in group["rules"]]
    namespaces = {rule["alert"]: rule["labels"]["namespace"] for rule in rules if "alert" in rule}
    assert (namespaces["NcclJobStalled"], namespaces["NcclGpuLost"]) == (
        "{{ $labels.training_namespace }}",
        "monitoring",
    )
    config = the("AlertmanagerConfig", objects)
    assert config["metadata"]["namespace"] == "research"
    assert config["spec"]["receivers"] == [{"name": "team", "webhookConfigs": [{"url": "http://pager.test"}]}]
    assert (config["spec"]["route"]["receiver"], config["spec"]["route"]["groupBy"][-1]) == ("team", "training_job")


def mounted_at(spec, path):
    [mount] = [each for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == str(path)]
    assert mount["readOnly"]
    return next(volume for volume in spec["volumes"] if volume["name"] == mount["name"])


@pytest.mark.parametrize("profile", PROFILES)
def test_the_daemon_gets_the_hosts_sysfs_its_own_address_and_a_token_that_no_file_holds(profile):
    pod, secret = pod_of(f"profile={profile}"), the("Secret", render(f"profile={profile}"))
    assert mounted_at(pod["spec"], environment(pod)["NCCL_EXPORTER_PATH_SYSFS"])["hostPath"]["path"] == "/sys"
    assert "NCCL_EXPORTER_WEB_ADVERTISE_IP" in environment(pod)
    assert mounted_at(pod["spec"], INSTALLED)["secret"]["secretName"] == secret["metadata"]["name"]
    assert not secret.keys() & {"data", "stringData"}
    account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    assert account not in str(the("ClusterRoleBinding", render(f"profile={profile}"))["subjects"])


def test_a_secret_of_your_own_takes_the_place_of_the_charts():
    assert "Secret" not in {document["kind"] for document in render("token.existingSecret=own")}
    assert mounted_at(pod_of("token.existingSecret=own")["spec"], INSTALLED)["secret"]["secretName"] == "own"
