import shutil

import pytest
import yaml

from rules.__main__ import FOLDER, main
from rules.model import Alert, Comment, Group, RuleFile
from rules.writer import to_yaml


def test_the_committed_yaml_is_what_the_generator_writes():
    assert main(["--check"]) == 0


@pytest.mark.parametrize("name", ["stalls.rules.yml", "stray.rules.yml"])
def test_drift_is_noticed(tmp_path, capsys, name):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    with (tmp_path / name).open("a") as file:
        file.write("# edited\n")
    assert main(["--check", f"--folder={tmp_path}"]) == 1
    assert capsys.readouterr().err.startswith(name)


@pytest.mark.parametrize("text", ["{{ $value }}: it's # 1", "no", "a:\n  - b\n\n# c"])
def test_a_text_that_looks_like_yaml_stays_text(text):
    alert = Alert("A", "up", severity="info", summary=text, description="d", dashboard=None)
    written = to_yaml(RuleFile("a.rules.yml", "About.", [Group("g", "1m", [Comment("Why\nit is so."), alert])]))
    assert yaml.safe_load(written)["groups"][0]["rules"][0]["annotations"]["summary"] == text
    assert "      # Why it is so.\n      - alert: A\n" in written
