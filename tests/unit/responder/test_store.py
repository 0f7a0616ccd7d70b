import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lab.simulation.history import fill
from nccl_exporter.responder import api, pages
from nccl_exporter.responder.query import parse_query
from nccl_exporter.responder.records import Action, ActionRecord, Result
from nccl_exporter.responder.store import StorageError, Store, incidents, journal, search
from nccl_exporter.responder.store.retention import Retention, prune
from nccl_exporter.responder.store.schema import MIGRATIONS

NOW, DAY = 1_800_000_000, 86400
VERSION_1 = Path(__file__).parents[2] / "golden/responder-1.sql"


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.transact(lambda db: fill(db, 300, NOW, nodes=20))
        yield store


def everything(store, **choice):
    return store.transact(lambda db: search.listed(db, search.Choice(**choice), 1000))


def prune_fully(store, retention):
    while store.transact(lambda db: prune(db, retention, NOW, 200)):
        pass


def test_a_database_of_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "incidents.db")) as db:
        db.executescript(VERSION_1.read_text())
    with closing(Store(tmp_path)) as store:
        [incident] = everything(store)
        shown = store.transact(lambda db: api.one(db, incident))
        bundle = store.transact(lambda db: incidents.gzipped_bundle(db, 1))
        [node] = store.transact(lambda db: search.offenders(db, "node", search.Choice(), 9))
    assert (
        shown.items() >= {"training_job": "slurm-7", "suspect_ranks": (1,), "outcome": "stopped_by_responder"}.items()
    )
    assert [(each["action"], each["result"]) for each in shown["actions"]] == [
        ("drain", "refused"),
        ("requeue", "done"),
    ]
    assert (node.name, node.jobs) == ("llama-node-1", 1)
    assert "Rank 1 on llama-node-1 is stuck" in pages.report(incident, [], bundle)


def test_a_later_release_migrates_it_and_this_one_then_leaves_it_untouched(store, tmp_path):
    store.close()
    with pytest.raises(StorageError, match="no such table"):
        Store(tmp_path, (*MIGRATIONS, "DELETE FROM incidents; DROP TABLE missing;"))
    with closing(Store(tmp_path, (*MIGRATIONS, "CREATE TABLE notes (text);"))) as later:
        assert len(everything(later)) == 300
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    with pytest.raises(StorageError, match="version 2, which needs a newer"):
        Store(tmp_path)
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()} == before


def test_another_programs_file_and_a_folder_in_use_are_refused(store, tmp_path):
    with pytest.raises(StorageError, match="another responder"):
        Store(tmp_path)
    (tmp_path / "other").mkdir()
    with closing(sqlite3.connect(tmp_path / "other/incidents.db")) as db:
        db.execute("CREATE TABLE precious (x)")
    with pytest.raises(StorageError, match="not a responder's database"):
        Store(tmp_path / "other")


def test_old_incidents_go_with_all_that_is_theirs(store):
    prune_fully(store, Retention(2 * DAY, 2**40))
    kept = everything(store)
    assert len(kept) == len(everything(store, since=NOW - 2 * DAY)) > 90
    for table in ("named", "bundles", "actions"):
        oldest = store.transact(lambda db, table=table: db.execute(f"SELECT min(incident) FROM {table}").fetchone())
        assert oldest[0] >= kept[-1].id


def test_over_the_cap_bundles_go_before_records_and_the_file_shrinks(store):
    cap = store.path.stat().st_size // 2
    prune_fully(store, Retention(90 * DAY, cap))
    has_bundle = [bool(store.transact(lambda db, n=n: incidents.gzipped_bundle(db, n))) for n in (1, 300)]
    assert (len(everything(store)), has_bundle) == (300, [False, True])
    assert cap * 0.9 < store.path.stat().st_size <= cap


def test_no_cap_drops_an_open_incident_or_frees_a_budget(store):
    record = ActionRecord(time=NOW - 60, action=Action.REQUEUE, target="job", result=Result.STARTED, reason="")
    store.transact(lambda db: journal.claim(db, incidents.by_id(db, 7), record, "once", journal.Budget(1, 1)))
    prune_fully(store, Retention(1, 1))
    assert [incident.id for incident in everything(store)] == [300, 7]
    assert store.transact(lambda db: incidents.gzipped_bundle(db, 300))


def test_the_sums_are_those_of_the_incidents_and_only_of_their_time_in_the_period(store):
    since, until = NOW - 3 * DAY, NOW - 2 * DAY
    edge = everything(store, since=since)[-1]
    since = edge.began + edge.idle_seconds / 2
    inside = everything(store, since=since, until=until, namespace=edge.training_namespace)
    choice = search.Choice(since=since, until=until, namespace=edge.training_namespace)
    losses = store.transact(lambda db: search.losses(db, choice))
    expected = sum(each.idle_gpus * (min(each.idle_until, until) - max(each.began, since)) for each in inside) / 3600
    assert (sum(loss.incidents for loss in losses), sum(loss.gpu_hours for loss in losses)) == (len(inside), pytest.approx(expected))  # fmt: skip
    assert expected < sum(each.idle_gpu_hours for each in inside)


def test_a_node_is_counted_once_for_each_job(store):
    first, *_ = offenders = store.transact(lambda db: search.offenders(db, "node", search.Choice(), 50, by_jobs=True))
    named = [each for each in everything(store, node=first.name) if each.cause in ("stuck", "hardware", "unresponsive")]
    assert first.incidents == len(named) > first.jobs == len({each.scheduler_job for each in named})
    assert [each.jobs for each in offenders] == sorted((each.jobs for each in offenders), reverse=True)


@pytest.mark.parametrize(
    "name", ["namespace", "job", "node", "against", "lost_node", "gpu", "line", "cause", "outcome", "result"]
)
@pytest.mark.parametrize("text", ["' OR 1=1 --", "%", '"', "gpu000"])
def test_a_filter_is_only_ever_text(store, name, text):
    assert everything(store, **{name: text}) == []


def test_the_api_pages_through_every_incident_once(store):
    seen, before = [], 0
    while before is not None:
        query = parse_query({"limit": "70", "before": str(before)}, NOW, "all", 1000)
        answer = store.transact(lambda db, query=query: api.listed(db, query))
        seen, before = seen + [each["id"] for each in answer["incidents"]], answer["next_before"]
    assert seen == list(range(300, 0, -1))


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[:-40], lambda whole: whole[:30] + bytes(9) + whole[39:], lambda _: gzip.compress(b"{}")],
)
def test_an_incident_whose_bundle_is_damaged_is_shown_without_it(store, damage):
    incident, bundle = store.transact(lambda db: (incidents.by_id(db, 1), incidents.gzipped_bundle(db, 1)))
    assert "its stored bundle is damaged" in pages.report(incident, [], damage(bundle))
