"""The HTML report in a real browser."""

import json
from contextlib import contextmanager

import msgspec
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from lab.simulation.inspected import whole
from lab.simulation.large_job import stalled_job
from nccl_exporter.inspection.formats import Bundle, UnseenNode
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.inspected import as_html
from tests.support.inspected import HOSTILE, running


@pytest.fixture(scope="module")
def show(browser, tmp_path_factory):
    """The page may ask for nothing but itself, and may raise no error."""

    @contextmanager
    def show(job, **options):
        path = tmp_path_factory.mktemp("report") / "report.html"
        path.write_text(as_html.one_job(job))
        with browser.new_context(offline=True, **options) as context:
            page, requests, errors = context.new_page(), [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: errors.append(message.text))
            page.goto(path.as_uri(), timeout=120_000)
            yield page
        assert (requests, errors) == ([path.as_uri()], [])

    return show


@pytest.fixture(scope="module")
def small():
    return whole(stalled_job(8, culprit=5))


def test_it_opens_on_the_suspect_and_needs_no_colour(show, small):
    with show(small, forced_colors="active") as page:
        expect(page.get_by_role("heading", level=1)).to_have_text("Rank 5 on llama-node-1 is stuck")
        expect(page.locator("#rank-detail")).to_contain_text("stuck at data.py:42 in next_batch")
        assert page.get_by_role("gridcell").all_inner_texts() == ["w", "S!", "w", "w", "w", "w", "w", "w"]
        expect(page.locator("svg .box-suspect")).to_contain_text("rank 5, suspect")
        assert page.locator("svg .arrow").count() >= 2


def test_everything_works_by_keyboard(show, small):
    with show(small) as page:
        keys, detail = page.keyboard, page.locator("#rank-detail")
        keys.press("Tab"), keys.type("node-0")
        expect(detail).to_contain_text("Rank 0 on")
        keys.press("Tab")
        for key, rank in (("ArrowRight", 1), ("End", 3), ("Home", 4), ("ArrowLeft", 4), ("ArrowRight", 5)):
            keys.press(key)
            expect(detail).to_contain_text(f"Rank {rank} on")
        keys.press("Tab"), keys.press("Tab"), keys.press("Enter")
        expect(page.locator("#waits")).to_be_visible()

        suspects, others = (page.locator("#tree li", has_text=name) for name in ("next_batch", "_engine_run"))
        keys.press("Tab"), keys.type("NEXT_b")
        expect(page.locator("#matches")).to_have_text("Found in 1 of 3 branches.")
        assert (suspects.is_visible(), others.is_visible()) == (True, False)
        keys.press("Control+a"), keys.type("rank 2")
        assert (suspects.is_visible(), others.is_visible()) == (False, True)
        keys.press("Control+a"), keys.press("Backspace")
        assert (suspects.is_visible(), others.is_visible()) == (True, True)
        keys.press("Tab"), keys.press("Tab"), keys.press("Enter")
        expect(suspects).to_be_hidden()
        keys.press("Shift+Tab"), keys.press("Enter")
        expect(suspects).to_be_visible()


def test_hostile_names_stay_text(show, small):
    text = msgspec.json.encode(small.bundle).decode()
    for name in ("llama", "research", "next_batch", "data.py", "all_reduce", "dp-", "Float"):
        text = text.replace(name, json.dumps(f"'\"{HOSTILE}")[1:-1])
    bundle = replace(msgspec.json.decode(text, type=Bundle), unseen_nodes=(UnseenNode(HOSTILE, HOSTILE),))
    # Without the policy, so that the escaping is tested by itself.
    with show(WholeJob(bundle), bypass_csp=True) as page:
        page.locator("#search").fill("<img")
        expect(page.locator("#tree .match").first).to_be_visible()
        for part in ("h1", "#rank-detail", "#grid", "#tree", "svg", "#waits"):
            assert "</script><img src=x" in page.locator(part).text_content(), part
        assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 1]
        assert not {"\x1b", "\u202e"} & set(page.content())


def test_a_healthy_job_has_no_suspect(show):
    with show(whole(running())) as page:
        expect(page.locator("header")).to_contain_text("RUNNING")
        assert page.locator(".suspect").count() == 0


def test_16384_ranks(show):
    """One simulated node stands for every healthy one."""
    bundle = whole(stalled_job(16, culprit=5)).bundle
    culprits, other = bundle.nodes

    def moved(node, number):
        [job], name, shift = node.jobs, f"gpu{number:04}", 8 * number - node.jobs[0].evidence.ranks[0].rank
        ranks = tuple(replace(rank, rank=rank.rank + shift, node=name) for rank in job.evidence.ranks)
        job = replace(
            job,
            evidence=replace(job.evidence, ranks=ranks, world_size=16_384),
        )
        return replace(node, node=name, jobs=(job,))

    nodes = tuple(moved(culprits if number == 1500 else other, number) for number in range(2048))
    with show(WholeJob(replace(bundle, nodes=nodes))) as page:
        assert page.locator("#grid i").count() == 16_384
        expect(page.locator("#r12005")).to_be_in_viewport()
        expect(page.locator("#r12005")).to_have_text("S!")
        page.locator("#find").fill("16383")
        expect(page.locator("#r16383")).to_be_in_viewport()
        expect(page.locator("#rank-detail")).to_contain_text("Rank 16383 on gpu2047")
