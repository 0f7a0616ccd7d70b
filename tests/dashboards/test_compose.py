"""The Compose stack's files, checked with each program's own tool and against each other."""

import shutil
import subprocess

import yaml

from lab.prometheus import DEPLOY, rule_files
from lab.toolchain import require
from nccl_exporter.commands import respond
from nccl_exporter.tokens import INSTALLED, read_token

FOLDER = DEPLOY / "compose"
SERVICES = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]


def file_in(service, path):
    """The file of the checkout that a container sees at `path`."""
    for source, target, *_ in (volume.split(":") for volume in SERVICES[service]["volumes"]):
        if source.startswith(".") and path.startswith(target):
            found = FOLDER / (source + path.removeprefix(target))
            assert found.exists(), found
            return found
    raise AssertionError(f"nothing is mounted at {path}")


def assert_serves(address):
    service, port = address.split(":")
    assert SERVICES[service]["ports"] == [f"127.0.0.1:{port}:{port}"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_prometheus_loads_every_rule_file_and_finds_its_peers(tmp_path):
    path = shutil.copy(file_in("prometheus", "/etc/prometheus/prometheus.yml"), tmp_path / "prometheus.yml")
    shutil.copytree(file_in("prometheus", "/etc/prometheus/rules"), tmp_path / "rules")
    assert f"{len(rule_files())} rule files found" in run(require("promtool"), "check", "config", path)
    config = yaml.safe_load(path.read_text())
    for part in (*config["scrape_configs"], config["alerting"]["alertmanagers"][0]):
        assert_serves(part["static_configs"][0]["targets"][0])


def test_alertmanager_routes_a_page():
    config = f"--config.file={file_in('alertmanager', '/etc/alertmanager/alertmanager.yml')}"
    assert run(require("amtool"), "config", "routes", "test", config, "severity=critical").strip() == "on-call"
    page = "severity=critical", "alertname=NcclJobStalled"
    assert run(require("amtool"), "config", "routes", "test", config, *page).strip() == "responder,on-call"


def test_the_responder_takes_its_flags_and_finds_prometheus():
    args = respond.parser().parse_args(SERVICES["responder"]["command"][1:])
    assert_serves(args.prometheus.removeprefix("http://"))
    assert_serves(f"responder:{args.address[1]}")
    assert SERVICES["responder"]["volumes"][0] == f"responder:{args.folder}"


def test_one_token_is_made_once_and_reaches_all_who_need_it(tmp_path):
    maker, made = SERVICES["token"], []
    for _ in range(2):
        subprocess.run([*maker["entrypoint"], *maker["command"]], cwd=tmp_path, check=True)
        made.append(read_token(tmp_path / INSTALLED.name))
    assert (made[0], maker["volumes"]) == (made[1], [f"token:{maker['working_dir']}"])
    for service in ("exporter", "responder", "alertmanager"):
        assert f"token:{INSTALLED.parent}:ro" in SERVICES[service]["volumes"]
        assert SERVICES[service]["depends_on"] == {"token": {"condition": "service_completed_successfully"}}
    receivers = yaml.safe_load((FOLDER / "alertmanager.yml").read_text())["receivers"]
    [hook] = [hook for each in receivers for hook in each.get("webhook_configs", ())]
    assert hook["http_config"]["authorization"]["credentials_file"] == str(INSTALLED)


def test_the_exporter_reads_the_hosts_sysfs():
    exporter = SERVICES["exporter"]
    assert f"/sys:{exporter['environment']['NCCL_EXPORTER_PATH_SYSFS']}:ro" in exporter["volumes"]


def test_grafana_is_provisioned_with_prometheus_and_the_dashboards():
    def provisioned(kind):
        (path,) = file_in("grafana", f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(path.read_text())

    assert_serves(provisioned("datasources")["datasources"][0]["url"].removeprefix("http://"))
    dashboards = file_in("grafana", provisioned("dashboards")["providers"][0]["options"]["path"])
    home = file_in("grafana", SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == dashboards
    assert_serves("grafana:3000")
