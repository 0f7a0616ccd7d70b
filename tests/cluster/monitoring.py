"""The monitoring stack beside the cluster."""

import re
import signal

import yaml

from lab.prometheus import Prometheus
from tests.cluster.cluster import NAMESPACE, RELEASE

NO_ROUTES = {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}


def write_rules(cluster, folder):
    (folder / "rules.yml").write_text(yaml.safe_dump(cluster.get("prometheusrule", "-n", NAMESPACE, RELEASE)["spec"]))


def operator_prometheus(cluster, folder, alertmanager=None, address=None):
    """What the Prometheus Operator would make of the PodMonitor and the PrometheusRule in the cluster."""
    write_rules(cluster, folder)
    monitor = cluster.get("podmonitor", "-n", NAMESPACE, RELEASE)["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    wanted = {f"label_{re.sub('[./]', '_', name)}": value for name, value in monitor["selector"]["matchLabels"].items()}
    wanted |= {"container_port_name": endpoint["port"], "phase": "Pending|Running"}
    relabelings = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{name}"], "regex": value}
        for name, value in wanted.items()
    ]
    relabelings.append({"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"})
    for rule in endpoint["relabelings"]:
        relabelings.append({re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()})
    discovery = [{"role": "pod", "kubeconfig_file": cluster.kubeconfig}]
    scrape = {"job_name": "podMonitor", "kubernetes_sd_configs": discovery, "relabel_configs": relabelings}
    options = {"scrape": endpoint["interval"], "config": {"scrape_configs": [scrape]}, "alertmanager": alertmanager}
    return Prometheus(rules=[folder / "rules.yml"], address=address, **options)


def reload(server):
    server.process.send_signal(signal.SIGHUP)


def load_operator_routes(cluster, namespace, alertmanager):
    """What the Prometheus Operator would make of one namespace's AlertmanagerConfig."""

    def translated(part):
        if isinstance(part, list):
            return [translated(each) for each in part]
        if not isinstance(part, dict):
            return part
        if "matchType" in part:
            return f'{part["name"]} {part["matchType"]} "{part["value"]}"'
        return {re.sub("([A-Z])", r"_\1", key).lower(): translated(value) for key, value in part.items()}

    own = translated(cluster.get("alertmanagerconfig", "-n", namespace, RELEASE)["spec"])
    own["route"]["matchers"].append(f'namespace = "{namespace}"')
    config = {"route": NO_ROUTES["route"] | {"routes": [own["route"]]}}
    config["receivers"] = NO_ROUTES["receivers"] + own["receivers"]
    (alertmanager.folder / "config.yml").write_text(yaml.safe_dump(config))
    reload(alertmanager)


def restart_exporter(cluster, revision):
    (before,) = cluster.exporter_pods()
    cluster.upgrade(f"podAnnotations.revision={revision}")
    assert [pod["metadata"]["uid"] for pod in cluster.exporter_pods()] != [before["metadata"]["uid"]]
