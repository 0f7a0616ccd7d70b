"""What a tag publishes."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from lab.installing import ROOT, call
from lab.toolchain import require
from nccl_exporter import __version__

IMAGE = "registry.example.com/team/nccl-exporter"
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())


def package(checkout, tag, folder):
    env = os.environ | {"HELM": str(require("helm")), "PYTHON": sys.executable}
    command = [checkout / "deploy/package.sh", tag, IMAGE, folder]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def images_in(manifest):
    return set(re.findall(r'image: "?([^"\s]+)', manifest))


def test_a_tag_of_another_version_builds_nothing(tmp_path):
    done = package(ROOT, f"v{__version__}0", tmp_path / "dist")
    assert (done.returncode, f"must be v{__version__}" in done.stderr) == (1, True)
    assert not (tmp_path / "dist").exists()


def test_one_number_sets_the_version_of_the_wheel_the_chart_and_the_manifest(tmp_path, monkeypatch):
    monkeypatch.setenv("HELM", str(require("helm")))
    checkout, dist = tmp_path / "checkout", tmp_path / "dist"
    for name in ("exporter", "deploy", "grafana/dashboards"):
        shutil.copytree(ROOT / name, checkout / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    source, changes = checkout / "exporter/nccl_exporter/__init__.py", checkout / "docs/upgrading.md"
    source.write_text(source.read_text().replace(__version__, "9.8.7"))
    changes.parent.mkdir()
    changes.touch()

    assert "run make generate" in package(checkout, "v9.8.7", dist).stderr
    call(checkout / "deploy/kubernetes/render.sh", cwd=tmp_path)
    assert "no section for 9.8.7" in package(checkout, "v9.8.7", dist).stderr
    changes.write_text("## 9.8.7\n")
    done = package(checkout, "v9.8.7", dist)
    assert done.returncode == 0, done.stderr

    chart, manifest, wheel = sorted(dist.iterdir())
    assert [chart.name, manifest.name, wheel.name] == [
        "nccl-exporter-9.8.7.tgz",
        "nccl-exporter-9.8.7.yaml",
        "nccl_exporter-9.8.7-py3-none-any.whl",
    ]
    rendered = call(require("helm"), "template", chart, "--set=prometheusRule.enabled=true", cwd=tmp_path)
    assert images_in(rendered) == images_in(manifest.read_text()) == {f"{IMAGE}:9.8.7"}
    assert "NcclJobStalled" in rendered
    assert "localhost/" not in manifest.read_text()
    assert "nccl_probe/sitecustomize.py" in zipfile.ZipFile(wheel).namelist()


def test_the_docs_are_of_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "docs/upgrading.md").read_text()
    tags = {tag for page in ROOT.glob("docs/*.md") for tag in re.findall(r"IMAGE:(\d[\d.]*)", page.read_text())}
    assert tags <= {__version__}


def test_each_job_of_the_workflow_may_write_only_where_it_publishes():
    assert WORKFLOW["permissions"] == {}
    jobs = WORKFLOW["jobs"].items()
    writes = {(name, scope) for name, job in jobs for scope, right in job["permissions"].items() if right == "write"}
    assert writes == {("registry", "packages"), ("github", "contents"), ("pypi", "id-token")}


@pytest.mark.parametrize("name", ["registry", "github", "pypi"])
def test_nothing_is_published_before_the_tag_is_checked_and_the_tests_pass(name):
    earlier = [name]
    for each in earlier:
        needs = WORKFLOW["jobs"][each].get("needs", [])
        earlier += [needs] if isinstance(needs, str) else needs
    assert {"package", "test"} <= set(earlier)
