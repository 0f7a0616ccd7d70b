"""Type-checks the JSON against @grafana/schema, which Grafana generates from its own definitions."""

import copy
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from lab.dashboards import load_dashboards, panels_of
from lab.toolchain import TOOLS, require, unavailable

PACKAGES = ("@grafana/schema@12.4.11", "typescript@5.9.3")
HEADER = """
import type * as schema from '@grafana/schema';
{imports}
// JSON holds an enum's value, not the enum.
type Json<T> = T extends string ? `${{T}}` : T extends number ? number : T extends object ? {{[K in keyof T]: Json<T[K]>}} : T;
// Grafana fills in the options that a panel leaves out.
type Given<T> = T extends unknown[] ? T : T extends object ? {{[K in keyof T]?: Given<T[K]>}} : T;
"""
# The type of each panel's own field settings.
CUSTOM = {
    "bargauge": "never",
    "heatmap": "heatmap.FieldConfig",
    "stat": "never",
    "state-timeline": "statetimeline.FieldConfig",
    "table": "schema.TableFieldOptions",
    "timeseries": "schema.GraphFieldConfig",
}


@pytest.fixture(scope="module")
def modules():
    """Two packages, about 26 MB, installed once."""
    require("node")
    folder = TOOLS / "-".join(PACKAGES).replace("/", "-")
    if not folder.exists():
        TOOLS.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=TOOLS))
        command = [require("npm"), "install", "--ignore-scripts", "--no-audit", "--prefix", draft, *PACKAGES]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if done.returncode:
            shutil.rmtree(draft)
            unavailable(f"npm could not install {PACKAGES}: {done.stderr[-300:]}")
        draft.rename(folder)
    return folder / "node_modules"


def declarations(board):
    """Each part of the dashboard, with the type that it must have."""
    board = copy.deepcopy(board)
    for marks in board.get("annotations", {}).get("list", ()):
        # Prometheus's own keys, which the core schema leaves open.
        for key in ("expr", "titleFormat", "textFormat", "useValueForTime"):
            marks.pop(key, None)
    yield "Json<schema.Dashboard>", board
    for panel in panels_of(board):
        yield f"Given<Json<{panel['type'].replace('-', '')}.Options>>", panel["options"]
        custom = f"Given<Json<{CUSTOM[panel['type']]}>>"
        if settings := panel["fieldConfig"]["defaults"].get("custom"):
            yield custom, settings
        for override in panel["fieldConfig"]["overrides"]:
            for setting in override["properties"]:
                name = setting["id"].removeprefix("custom.")
                yield "Json<schema.FieldConfig>" if name == setting["id"] else custom, {name: setting["value"]}


def test_dashboards_match_the_schema_and_spoilt_ones_do_not(modules, tmp_path):
    boards = load_dashboards()
    text = json.dumps(boards["nccl-job"])
    spoilt = {
        "spoilt-key": text.replace('"gridPos"', '"gridPosition"'),
        "spoilt-option": text.replace('"textMode": "name"', '"textMode": "title"'),
        "spoilt-override": text.replace('"custom.width"', '"custom.wide"'),
    }
    (tmp_path / "node_modules").symlink_to(modules)
    imports = "\n".join(
        f"import type * as {kind} from './node_modules/@grafana/schema/dist/types/raw/composable/{kind}/panelcfg/x/types.gen';"
        for kind in (name.replace("-", "") for name in CUSTOM)
    )
    for name, board in (boards | {name: json.loads(text) for name, text in spoilt.items()}).items():
        parts = [
            f"const part{n}: {kind} = {json.dumps(part, indent=1)};"
            for n, (kind, part) in enumerate(declarations(board))
        ]
        (tmp_path / f"{name}.ts").write_text(HEADER.format(imports=imports) + "\n".join(parts))
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--lib", "es2020", "--module", "preserve"]
    command = [require("node"), modules / "typescript/bin/tsc", *flags, *(path.name for path in tmp_path.glob("*.ts"))]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False).stdout
    errors = [line for line in output.splitlines() if not line.startswith(" ")]
    assert [line[:300] for line in errors if not line.startswith("spoilt-")] == []
    assert {line.partition(".ts")[0] for line in errors} == set(spoilt)
