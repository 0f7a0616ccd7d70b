"""The HTML report in a real browser."""

import json
import re
from contextlib import contextmanager

import msgspec
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from lab.simulation.inspected import whole, with_ranks
from lab.simulation.large_job import slow_job, stalled_job, widened
from nccl_exporter.events.positions import Wait
from nccl_exporter.inspection.formats import Bundle, UnseenNode
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.inspected import as_html
from tests.support.inspected import HOSTILE, running, stalled
from tests.support.responding import break_port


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
        for _ in range(1 + page.locator("#waits a").count()):
            keys.press("Tab")
        keys.type("NEXT_b")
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


def test_a_slow_job_shows_its_history_its_late_rank_and_where_that_differs(show):
    with show(whole(slow_job(16, culprit=10))) as page:
        expect(page.get_by_role("heading", level=1)).to_contain_text("Steps take 46% longer since")
        heights = [float(point.split(",")[1]) for point in page.locator("polyline").get_attribute("points").split()]
        assert (100 - heights[-1]) / (100 - heights[0]) == pytest.approx(1.46, abs=0.05)
        assert (page.locator("#heat .heat0").count(), page.locator("#heat .late").count()) == (15, 1)
        late, others = page.locator(".flame").all()
        assert [text.split(" (")[0] for text in late.locator(".more text").all_text_contents()] == [
            "train.py:84 in main",
            "[data]",
        ]
        expect(others.locator(".more").last).to_contain_text("[communication]")
        page.locator("#heat .late").click()
        expect(page.locator("#rank-detail")).to_contain_text("Rank 10 on")


def test_hostile_lines_in_a_profile_stay_text(show):
    text = msgspec.json.encode(whole(slow_job(4, culprit=1)).bundle).decode()
    bundle = msgspec.json.decode(text.replace("train.py", json.dumps(HOSTILE)[1:-1]), type=Bundle)
    with show(WholeJob(bundle), bypass_csp=True) as page:
        assert "</script><img src=x" in page.locator(".flame").first.text_content()
        assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 1]


def test_16384_ranks(show):
    with show(WholeJob(widened(2048, culprits_node=1500))) as page:
        assert page.locator("#grid i").count() == 16_384
        expect(page.locator("#r12005")).to_be_in_viewport()
        expect(page.locator("#r12005")).to_have_text("S!")
        for text, rank in (("16383", 16383), ("9,001", 9001), ("Trainer-77", 616), ("gpu0003", 24)):
            page.locator("#find").fill(text)
            expect(page.locator(f"#r{rank}")).to_be_in_viewport()
            expect(page.locator("#rank-detail")).to_contain_text(f"Rank {rank} on")
        for text in ("trainer-1125", "9001", "9,001"):
            page.locator("#search").fill(text)
            expect(page.locator("#matches")).to_contain_text("Found in 2 of")
        its_stack = page.locator("#tree [data-ranks] [data-ranks]:visible").last
        its_stack.get_by_text(re.compile("All [0-9,]+ ranks")).click()
        expect(its_stack.locator(".whole-list p")).to_contain_text(re.compile(r"9000-9007, .* 16376-16383$"))


@pytest.mark.parametrize("seed", [18, 3, 7])
def test_links_lead_from_every_rank_to_the_culprit(show, seed):
    with show(whole(stalled(lambda job: job.halt(2), layout=(2, 2, 2), seed=seed))) as page:
        detail = page.locator("#rank-detail")
        for rank in range(8):
            page.locator(f"#r{rank}").click()
            for _ in range(7):
                if detail.get_by_role("link").count():
                    detail.get_by_role("link").first.click()
            expect(detail).to_contain_text("Rank 2 on")


# Whether any arrow has a point inside a box.
ARROW_BEHIND_A_BOX = """() => {
  const boxes = [...document.querySelectorAll("svg rect")].map((rect) => rect.getBoundingClientRect());
  return [...document.querySelectorAll("svg .arrow")].some((arrow) =>
    Array.from({ length: 49 }, (_, n) => arrow.getPointAtLength((arrow.getTotalLength() * (n + 1)) / 50))
      .map((point) => point.matrixTransform(arrow.getScreenCTM()))
      .some(({ x, y }) => boxes.some((box) => box.left + 3 < x && x < box.right - 3 && box.top < y && y < box.bottom)));
}"""


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["halt", "mismatch", "swap_order"])
def test_no_arrow_passes_behind_a_box(show, fault, seed):
    with show(whole(stalled(lambda job: getattr(job, fault)(2), layout=(2, 4, 2), seed=seed))) as page:
        assert page.locator("svg .arrow").count()
        assert not page.evaluate(ARROW_BEHIND_A_BOX)


def test_an_odd_call_behind_a_queued_send_is_in_the_graph(show):
    bundle = whole(stalled(lambda job: job.mismatch(2), layout=(2, 2, 2))).bundle
    send = Wait(op="send", peers=(6,), one_way=True, order=0)
    job = WholeJob(
        with_ranks(bundle, lambda rank: replace(rank, waits=(send, *rank.waits)) if rank.rank == 2 else rank)
    )
    with show(job) as page:
        expect(page.locator("svg .box-suspect").filter(has_text="log_metrics")).to_have_count(1)
        expect(page.locator("svg .box-plain").filter(has_text="all_reduce")).to_have_count(1)


def test_a_suspect_with_no_stack_and_a_node_out_of_sight_are_shown_as_such(show):
    job = stalled(lambda job: job.halt(1), layout=(1, 1, 12))
    bundle = whole(job, job.nodes[:2], [UnseenNode("llama-node-2", "it cannot be reached")]).bundle
    with show(WholeJob(with_ranks(bundle, lambda rank: replace(rank, frames=()) if rank.rank == 1 else rank))) as page:
        expect(page.locator("#tree summary").first).to_have_text("rank 1 suspect no stack")
        expect(page.locator("#grid .unseen")).to_contain_text(["ranks 8-11", "llama-node-2"])


def test_long_names_are_whole_on_a_phone_and_a_device_is_spelt_as_typed(show):
    names = [f"gke-research-us-central1-a3-megagpu-pool-{number}-7f3c9a1e-x4kq.internal" for number in range(2)]
    with show(whole(stalled(break_port, node_names=names)), viewport={"width": 360, "height": 740}) as page:
        expect(page.get_by_role("heading", level=1)).to_contain_text(re.compile("^mlx5_0 port 1"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("#grid b").evaluate_all("all => all.map(b => b.scrollWidth <= b.clientWidth)") == [True] * 2


def test_a_saved_report_gives_the_time_of_the_watchdog_and_no_countdown(show):
    with show(whole(stalled(start=1_800_000_000))) as page:
        expect(page.locator("header")).to_contain_text("The watchdog's time is 2027-01-15 08:10:2")
        expect(page.locator("header")).not_to_contain_text("fires in")
