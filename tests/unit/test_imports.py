"""Who may import whom, where import-linter cannot see: folders that are no packages, and imports at run time."""

import ast
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.mark.parametrize("folder", ["exporter", "lab", "benchmarks", "grafana", "demo"])
def test_nothing_outside_the_tests_imports_from_them(folder):
    files = [path for path in (ROOT / folder).rglob("*.py") if "node_modules" not in path.parts]
    assert files
    assert [(path, name) for path in files for name in imported_modules(path) if name.split(".")[0] == "tests"] == []


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--", "true"], ["analyze", ROOT / "tests/golden/pod.log"]])
def test_only_the_daemon_imports_its_sources(arguments):
    command = [sys.executable, "-m", "nccl_exporter", *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "nccl_exporter.collectors" in modules
    sources = {name.rpartition(".")[2] for name in modules if name.startswith("nccl_exporter.sources.")}
    assert sources <= {"inputs", "dump_pool", "bundles"}


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("benchmarks/[a-z]*.py")} - {"fuzz"}))
def test_a_benchmark_uses_only_names_that_exist(name):
    """Nothing else runs them between releases. `fuzz` needs atheris, but its targets are here."""
    benchmark = importlib.import_module(f"benchmarks.{name}")
    modules = {alias: each for alias, each in vars(benchmark).items() if inspect.ismodule(each)}
    used = [node for node in ast.walk(ast.parse(inspect.getsource(benchmark))) if isinstance(node, ast.Attribute)]
    used = [(node.value.id, node.attr) for node in used if getattr(node.value, "id", None) in modules]
    assert [(alias, attribute) for alias, attribute in used if not hasattr(modules[alias], attribute)] == []
