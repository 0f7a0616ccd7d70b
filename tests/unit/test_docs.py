import re
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from lab import reference

ROOT = reference.DOCS.parent
PAGES = sorted([ROOT / "README.md", *reference.DOCS.glob("*.md")])


@pytest.mark.parametrize("page", reference.TABLES)
def test_generated_tables_match_the_code(page):
    assert (reference.DOCS / page).read_text() == reference.rendered(page), "run `make generate`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(re.findall(r"docs/[\w-]+\.md", PAGES[0].read_text()))


def test_the_advice_for_mimir_lets_the_page_see_its_suspects():
    """The page's text is filled in at the present, from results that are as old as the rules' delay."""
    for page in ("alerts.md", "large-fleets.md"):
        assert "-ruler.evaluation-delay-duration=0" in (reference.DOCS / page).read_text()


def requirements_of(name):
    needed = (Requirement(text) for text in metadata.requires(name) or ())
    return [each for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]


def test_the_docs_name_each_dependency_under_a_gnu_licence():
    names, text = ["nccl-exporter"], (reference.DOCS / "security.md").read_text()
    for name in names:
        names += {each.name for each in requirements_of(name)}.difference(names)
    fields = ("License", "License-Expression", "Classifier")
    gnu = [name for name in names if any("GPL" in str(metadata.metadata(name).get_all(field)) for field in fields)]
    assert gnu
    assert [name for name in gnu if name.lower() not in text.lower()] == []


def test_a_py_spy_that_cannot_read_python_3_14_is_not_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [py_spy] = [each for each in map(Requirement, project["dependencies"]) if each.name == "py-spy"]
    assert "0.4.1" not in py_spy.specifier
