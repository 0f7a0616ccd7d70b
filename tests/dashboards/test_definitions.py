"""What can be told from the committed JSON alone."""

import itertools
import json
import re
import shutil
from urllib.parse import urlsplit

import pytest

from grafana import colors
from grafana.__main__ import main
from lab.dashboards import FOLDER, load_dashboards, load_runbooks, panels_of, variables_in
from lab.prometheus import rule_files

# The SDK deprecates the dashboard format that every Grafana reads in favour of one that only the newest do.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
BOARDS = load_dashboards()
BUILT_IN = {"__interval", "__interval_ms", "__range", "__range_s", "__rate_interval"}
every_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


def variable_names(board):
    return [variable["name"] for variable in board["templating"]["list"]]


def assert_resolves(url, parameters=()):
    target = BOARDS[urlsplit(url).path.removeprefix("/d/")]
    passed = [*parameters, *re.findall(r"var-(\w+)=", url), *re.findall(r"\$\{(\w+):queryparam\}", url)]
    assert set(passed) <= set(variable_names(target)), url


def test_the_committed_json_is_what_the_generator_writes():
    assert main(["--check"]) == 0
    assert set(BOARDS) == {"nccl-fleet", "nccl-job", "nccl-node", "nccl-goodput", "nccl-exporter"}


@pytest.mark.parametrize("name", ["nccl-job.json", "stray.json"])
def test_drift_is_noticed(tmp_path, capsys, name):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert main(["--check", f"--folder={tmp_path}"]) == 1
    assert capsys.readouterr().err.startswith(name)


@every_board
def test_panels_follow_the_conventions(board):
    assert board["editable"] is False
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    for panel in panels_of(board):
        defaults = panel["fieldConfig"]["defaults"]
        assert all((panel["title"], panel["description"], defaults["unit"], defaults["noValue"])), panel["title"]
        assert {part["datasource"]["uid"] for part in (panel, *panel["targets"])} == {"${datasource}"}
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
        for target in panel["targets"]:
            assert set(re.findall(r"\[(\$?\w+)\]", target["expr"])) <= {"$__range", "$__interval", "$__rate_interval"}
            assert 'cluster=~"$cluster"' in target["expr"]


@every_board
def test_panels_do_not_overlap(board):
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23


@every_board
def test_colours_come_from_the_one_palette(board):
    palette = {value for name, value in vars(colors).items() if name.isupper() and isinstance(value, str)}
    used = set(re.findall(r'"(?:color|fixedColor|iconColor)": "([^"]+)"', json.dumps(board)))
    assert used
    assert used <= {*palette, *colors.GPU_LINES, "text"}


@every_board
def test_each_variable_is_defined_before_it_is_used(board):
    defined = set(BUILT_IN)
    for variable in board["templating"]["list"]:
        assert variables_in(variable["query"]) <= defined, variable["name"]
        defined.add(variable["name"])
    queries = [target["expr"] for panel in panels_of(board) for target in panel["targets"]]
    assert variables_in(" ".join(queries)) <= defined


@every_board
def test_links_resolve_and_keep_the_time_range(board):
    assert len(board["links"]) == len(BOARDS) - 1
    for link in board["links"]:
        assert link["keepTime"]
        assert_resolves(link["url"])
    cell_links = 0
    for panel in panels_of(board):
        overrides = panel["fieldConfig"]["overrides"]
        columns = {f"__data.fields.{override['matcher']['options']}" for override in overrides}
        for url in re.findall(r'"url": "([^"]+)"', json.dumps(overrides)):
            assert_resolves(url)
            assert "${__url_time_range}" in url
            assert variables_in(url) <= {"__url_time_range", *variable_names(board), *columns}
            cell_links += 1
    assert cell_links


def test_the_links_in_alerts_resolve():
    rules = "".join(path.read_text() for path in rule_files())
    links = re.findall(r"(/d/[\w-]+)\s*(?:\{\{- \"\" \}\})?(.*)", rules)
    assert {path for path, _ in links} >= {"/d/nccl-job", "/d/nccl-node"}
    for path, rest in (link for link in links if link[0] != "/d/nccl-runbooks"):
        assert_resolves(path, re.findall(r"var-(\w+)=", rest))


@every_board
def test_a_label_that_a_link_carries_is_shown_as_it_is(board):
    for panel in panels_of(board):
        overrides = panel["fieldConfig"]["overrides"]
        carried = set(re.findall(r"__data\.fields\.(\w+)", json.dumps(overrides)))
        for override in (each for each in overrides if each["matcher"]["options"] in carried):
            shown = {each["id"]: each["value"] for each in override["properties"]}
            assert (shown["unit"], shown["noValue"]) == ("string", ""), panel["title"]


def test_the_runbooks_have_no_link_that_grafana_cannot_open():
    panels = load_runbooks()["panels"]
    targets = {f"/d/nccl-runbooks?viewPanel={panel['id']}" for panel in panels}
    links = {link for panel in panels for link in re.findall(r"\]\((.*?)\)", panel["options"]["content"])}
    assert len(targets) == len(panels)
    assert links
    assert links <= targets
