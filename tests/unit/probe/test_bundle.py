import ast
import pkgutil
import subprocess
import sys

import pytest

from lab import probe_bundle


def test_the_bundle_is_that_of_the_modules():
    assert probe_bundle.BUNDLE.read_text() == probe_bundle.rendered(), "run `make generate`"


@pytest.mark.parametrize("path", sorted(probe_bundle.PARTS.glob("*.py")), ids=lambda path: path.name)
def test_each_module_is_python_3_8_and_imports_only_the_standard_library(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert set(names) <= sys.stdlib_module_names


def test_the_folder_that_goes_on_a_jobs_path_can_hide_none_of_its_modules():
    assert {module.name for module in pkgutil.iter_modules([str(probe_bundle.FOLDER)])} == {
        "probe_parts",
        "sitecustomize",
    }


def test_a_python_without_torch_compiles_and_imports_next_to_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(probe_bundle.BUNDLE.read_text())

    def output(code, **env):
        return subprocess.check_output([sys.executable, "-c", f"import sys; {code}"], env=env, text=True).split()

    modules = "print(*sys.modules)"
    assert set(output(modules, PYTHONPATH=str(tmp_path))) - set(output(modules)) == {"sitecustomize"}
    assert output("print(*sys.modules['sitecustomize'].LOADED)", PYTHONPATH=str(tmp_path)) == ["pristine"]
