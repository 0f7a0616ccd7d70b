import re

import pytest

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
