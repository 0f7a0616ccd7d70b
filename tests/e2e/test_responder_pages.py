"""The responder's pages in a real browser, and behind TLS."""

import shutil
import ssl
import time
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from lab.daemon import Daemon
from lab.prometheus import Prometheus
from lab.responder import Responder
from lab.servers import free_port, wait_until
from lab.simulation.history import fill
from nccl_exporter.responder.records import Action, ActionRecord, Named, Result
from nccl_exporter.responder.store import Store, incidents, journal
from nccl_exporter.sources.bundles import read_bundle
from tests.support.inspected import HOSTILE
from tests.support.tls import MUTUAL, client, get

COUNT = 120


def responder_on(folder, *flags):
    return Responder(f"http://127.0.0.1:{free_port()}", folder, "--interval=1h", *flags)


def spoil(db):
    """Incident 118 has hostile text wherever a job could put it, and 119 has lost its bundle. 100 to 102 are rare kinds."""
    names = dict.fromkeys(("training_namespace", "training_job", "summary", "cause"), HOSTILE)
    named = [Named(kind, HOSTILE, HOSTILE) for kind in ("node", "gpu", "line")]
    evidence = incidents.Evidence(incidents.gzipped_bundle(db, 118), named)
    incidents.save(db, replace(incidents.by_id(db, 118), **names), evidence)
    journal.refuse(
        db, 118, ActionRecord(time=0, action=Action.DRAIN, target=HOSTILE, result=Result.REFUSED, reason=HOSTILE)
    )
    db.execute("DELETE FROM bundles WHERE incident = 119")
    db.execute("UPDATE incidents SET training_namespace = '', idle_gpus = 9999 WHERE id = 100")
    db.execute("INSERT INTO named VALUES ('lost_node', 101, 'gpu-that-died', '', 0)")
    would = ActionRecord(time=0, action=Action.REQUEUE, target="job 7", result=Result.DRY_RUN, reason="")
    journal.claim(db, incidents.by_id(db, 102), would, "once", journal.Budget(1, 1))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    with closing(Store(folder)) as store:
        store.transact(lambda db: fill(db, COUNT, time.time(), nodes=30))
        store.transact(spoil)
    with responder_on(folder) as responder:
        yield responder


@pytest.fixture
def show(browser):
    """A page may ask no other server, and may raise no error."""

    @contextmanager
    def show(responder, path="/", **options):
        with browser.new_context(**options) as context:
            page, requests, errors = context.new_page(), [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("console", lambda message: errors.append(message.text))
            page.goto(responder.url + path)
            yield page
            assert page.evaluate("window.hit") is None
        assert [url for url in requests if not url.startswith((responder.url, "data:"))] == []
        assert [error for error in errors if "404" not in error] == []

    return show


def rows(page, section="incidents"):
    return page.locator(f"#{section} tr:has(td)")


def test_an_empty_responder_says_so_and_does_not_call_that_health(show, tmp_path):
    with responder_on(tmp_path) as responder, show(responder) as page:
        expect(page.get_by_role("main")).to_contain_text("No incident has been recorded yet")
        expect(page.get_by_role("main")).to_contain_text("does not show that the cluster is healthy")
        page.goto(f"{responder.url}/incidents/find?namespace=ml&job=llama&at=nonsense")
        expect(page.get_by_role("heading")).to_have_text("No incident of ml/llama is recorded for that time")
        page.get_by_role("link", name="All incidents").click()
        expect(page).to_have_url(f"{responder.url}/")


def test_the_filters_narrow_the_sums_and_the_list_together(show, full):
    with show(full) as page:
        expect(page.locator("#total")).to_contain_text(f"{COUNT} incidents")
        page.get_by_label("Namespace").fill("vision")
        page.get_by_label("Cause").select_option("stuck")
        page.get_by_role("button", name="Show").click()
        chosen = full.incidents("namespace=vision&cause=stuck")
        expect(rows(page)).to_have_count(len(chosen))
        hours = sum(each["idle_gpu_hours"] for each in chosen)
        expect(rows(page, "losses").locator("td")).to_have_text(["vision", "stuck", f"{hours:,.0f}", str(len(chosen))])
        page.get_by_role("link", name="Clear").click()
        page.get_by_label("Period").select_option("24h")
        page.get_by_role("button", name="Show").click()
        expect(rows(page)).to_have_count(len(full.incidents("period=24h")))
        page.get_by_label("Or from").fill("2020-01-01")
        page.get_by_label("To", exact=True).fill("2020-01-02")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#total")).to_contain_text("No incident matches")


def test_the_list_is_paged_and_the_worst_node_leads_to_its_incidents(show, full):
    with show(full) as page:
        for count in (50, 50):
            expect(rows(page)).to_have_count(count)
            page.get_by_role("link", name="Older").click()
        expect(rows(page)).to_have_count(COUNT - 100)
        page.get_by_role("link", name="The latest").click()
        expect(rows(page).first).to_contain_text("open")
        rows(page, "nodes").first.get_by_role("link").first.click()
        expect(page.get_by_label("Counted against")).to_have_value("gpu0000")
        assert {"gpu0000" in row for row in rows(page).all_inner_texts()} == {True}


def test_every_count_leads_to_that_many_incidents(show, full):
    with show(full, "/?period=all") as page:
        for table in ("losses", "lines", "nodes", "gpus", "lost_nodes"):
            for row in range(min(rows(page, table).count(), 2)):
                count = (link := rows(page, table).nth(row).locator(".number a")).inner_text()
                link.click()
                expect(page.locator("#total b").first).to_have_text(count)
                page.go_back()


def test_the_node_named_most_often_heads_its_table_and_all_can_be_listed(show, full):
    with show(full) as page:
        expect(rows(page, "lost_nodes")).to_contain_text("gpu-that-died")
        page.locator("#nodes").get_by_role("link", name="List them all").click()
        counts = [int(count) for count in rows(page, "nodes").locator(".number a").all_inner_texts()]
        assert (len(counts) > 20, counts) == (True, sorted(counts, reverse=True))


def test_the_page_says_which_time_it_counts_and_the_later_choice_holds(show, full):
    edge = full.incidents()[10]
    seconds = round(time.time() - (edge["began"] + edge["ended"]) / 2)
    with show(full, f"/?period={seconds}s") as page:
        listed = sum(each["idle_gpu_hours"] for each in full.incidents(f"period={seconds}s"))
        expect(page.locator("#whole")).to_contain_text(f"come to {listed:,.0f} GPU-hours")
        page.get_by_label("Or from").fill("2020-01-01")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#total")).to_contain_text(f"{COUNT} incidents from 2020-01-01")
        expect(page.get_by_label("Period").locator("option:checked")).to_have_text("The dates given")
        page.get_by_label("Period").select_option("24h")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#total")).to_contain_text("in the last 24 hours")
        expect(page.get_by_label("Or from")).to_have_value("")


def test_a_job_is_found_as_the_page_writes_it_and_a_dry_run_by_a_filter(show, full):
    with show(full) as page:
        title = rows(page).first.locator("td").nth(1).inner_text()
        page.get_by_label("Job").fill(title)
        page.get_by_role("button", name="Show").click()
        expect(rows(page).first).to_contain_text(title)
        page.get_by_role("link", name="Clear").click()
        page.get_by_label("Action").select_option("dry_run")
        page.get_by_role("button", name="Show").click()
        expect(rows(page)).to_contain_text("dry run: requeue job 7")


def test_a_responder_that_cannot_reach_prometheus_or_the_nodes_says_so(show, full, tmp_path):
    with show(full) as page:
        expect(page.get_by_role("alert")).to_contain_text("cannot ask the Prometheus")

    with (
        Daemon("--no-web.evidence", "--node.name=gpu7") as daemon,
        Prometheus([f"127.0.0.1:{daemon.port}"], rules=[]) as prometheus,
    ):
        wait_until(lambda: prometheus.query("nccl_exporter_build_info"), "a scrape")
        with Responder(prometheus.url, tmp_path) as responder:
            wait_until(lambda: "have not answered" not in responder.get("/"), "its check")
            with show(responder) as page:
                expect(page.get_by_role("alert")).to_contain_text("gpu7: it refuses")


def test_an_incident_is_the_report_with_its_record_and_its_bundle(show, full):
    with show(full) as page:
        rows(page).first.get_by_role("link").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Rank 5 on llama-node-1 is stuck")
        expect(page.locator("#rank-detail")).to_contain_text("stuck at data.py:42 in next_batch")
        expect(rows(page, "actions")).to_contain_text("has not opted in")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the bundle").click()
        assert download.value.suggested_filename == f"incident-{COUNT}.json.gz"
        assert read_bundle(str(download.value.path())).job == "research/llama"
        page.goto(f"{full.url}/incidents/119")
        expect(page.locator("#record")).to_contain_text("dropped, to keep the database under its size cap")


def test_text_from_a_job_stays_text(show, full):
    with show(full, "/?job=onerror") as page:
        for section in ("losses", "lines", "nodes", "gpus", "incidents"):
            expect(rows(page, section)).to_contain_text('<img src=x onerror="window.hit=1">')
        rows(page, "lines").get_by_role("link").first.click()
        expect(page.locator("img")).to_have_count(0)
        assert "\u202e" not in page.content()
        page.goto(f"{full.url}/incidents/118")
        expect(page.locator("#actions")).to_contain_text("{{7*7}}")
        expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("path", ["/", "/incidents/120"])
def test_it_fits_a_phone(show, full, path):
    with show(full, path, viewport={"width": 390, "height": 800}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator(".wide").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/?period=soon", 400),
        ("/?from=yesterday", 400),
        ("/?to=9999-12-31", 400),
        ("/api/incidents?before=-1", 400),
        ("/api/incidents?job=%ff%00", 200),
        ("/incidents/find?job=%ed%a0%80&at=inf", 404),
        ("/incidents/999", 404),
        ("/incidents/" + "9" * 40, 404),
        ("/incidents/119/bundle.json.gz", 404),
        ("/api/incidents/1", 200),
        ("/webhook", 405),
    ],
)
def test_a_wrong_address_is_answered_plainly(full, path, status):
    assert get(full.port, path)[0] == status


def test_it_takes_the_daemons_web_config_and_renews_its_certificate(issued, tmp_path):
    shutil.copytree(issued, tmp_path, dirs_exist_ok=True)
    (tmp_path / "web.yml").write_text(MUTUAL + "  client_allowed_sans: [prometheus]\n")
    with responder_on(tmp_path / "data", f"--web.config.file={tmp_path / 'web.yml'}") as responder:
        for trusts in ("server", "renewed"):
            for suffix in ("crt", "key"):
                shutil.copy(issued / f"{trusts}.{suffix}", tmp_path / f"server.{suffix}")
            assert get(responder.port, "/", client(issued, "prometheus", trusts))[0] == 200
            assert get(responder.port, "/", client(issued, "other", trusts))[0] == 403
            for name in (None, "stranger"):
                with pytest.raises((ssl.SSLError, ConnectionError)):
                    get(responder.port, "/", client(issued, name, trusts))
