import gzip
import json
import os

import pytest

from lab import log_lines
from lab.simulation import aftermath
from lab.simulation.faults import HARMLESS
from lab.simulation.incidents import FAULTS, stalled_job
from lab.simulation.inspected import whole
from nccl_exporter import limits
from nccl_exporter.cli import main
from nccl_exporter.inspection.wire import encode_bundle
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.postmortem.bundles import Saved
from nccl_exporter.sources.bundles import read_bundle, write_bundle
from nccl_exporter.state.job_log import JobLog
from tests.support.inspected import running, stalled

ANSWER = ("failed", "cause", "suspect_ranks", "suspect_nodes")


@pytest.fixture(scope="module")
def bundle():
    return whole(stalled()).bundle


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(list(words or ["analyze", "--format=json", *files]))
        out, err = capsys.readouterr()
        return status, json.loads(out) if out.startswith("{") else out or err

    return run


def test_analyze_and_inspect_say_the_same_of_a_bundle(run, bundle):
    status, analysed = run({"b.json": encode_bundle(bundle)})
    assert [status, *map(analysed.get, ANSWER)] == [1, True, "collective_timeout", [5], ["llama-node-1"]]
    assert "data.py:42 in next_batch" in analysed["evidence"][0]["text"]
    status, inspected = run({}, "inspect", "--bundle=b.json", "--format=json")
    assert inspected.keys() >= analysed.keys() | {"suspect_nodes", "unseen_ranks", "stacks"}
    assert [status, *map(inspected.get, ANSWER)] == [1, *map(analysed.get, ANSWER)]


SAVED_OTHERWISE = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "indented": lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
    "with sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "with keys reversed": lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]))),
    "pasted": lambda text: f"Here is the bundle:\n```json\n{text}```\nThanks\n",
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_a_bundle_saved_another_way_gives_the_same_answer(run, bundle, way):
    clean = run({"b": encode_bundle(bundle)}), run({}, "inspect", "--bundle=b")
    assert (run({"b": SAVED_OTHERWISE[way](encode_bundle(bundle).decode())}), run({}, "inspect", "--bundle=b")) == clean


@pytest.mark.parametrize("command", [("analyze", "b"), ("inspect", "--bundle=b")])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:12], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:-2], "cut off"),
        (lambda data: gzip.compress(data)[:-40], "cut short"),
        (lambda data: data.replace(b'"schema_version":1', b'"schema_version":2', 1), "version 2, which needs a newer"),
        (lambda data: data.replace(b'"rank":5', b'"rank":"x"', 1), "damaged"),
        (lambda data: data[:40] + b"[" * 100_000 + b"}", "damaged"),
    ],
)
def test_a_bad_bundle_gets_a_clear_error(run, bundle, command, damage, message):
    status, error = run({"b": damage(encode_bundle(bundle))}, *command)
    assert (status, message in error, error.count("\n")) == (2, True, 1), error


def test_a_bundle_past_the_limit_is_refused_and_the_log_still_counts(run, bundle, monkeypatch):
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 1000)
    status, report = run({"b": encode_bundle(bundle), "job.log": log_lines.timeouts(0, 1, 3)})
    assert (status, report["suspect_ranks"], "a bundle is read up to" in report["notes"][0]) == (1, [2], True)


def test_a_failed_write_leaves_the_earlier_bundle_whole(tmp_path, bundle, monkeypatch):
    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    path = str(tmp_path / "b.json.gz")
    write_bundle(bundle, path)
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        write_bundle(whole(running()).bundle, path)
    assert (os.listdir(tmp_path), read_bundle(path)) == (["b.json.gz"], bundle)


def test_the_report_is_shown_even_if_the_bundle_cannot_be_saved(run, bundle):
    status, text = run({"b": encode_bundle(bundle)}, "inspect", "--bundle=b", "--save=no/such/folder")
    assert (status, text.split()[0]) == (2, "STALLED")


def test_the_bundle_of_a_healthy_job_is_no_failure(run):
    status, report = run({"b": encode_bundle(whole(running()).bundle)})
    assert (status, report["cause"], report["notes"]) == (0, "none", ["b: when it was saved, the job was running"])


def test_cancelling_the_job_does_not_move_the_blame(run, bundle):
    status, report = run({"b": encode_bundle(bundle), "job.log": log_lines.failed(0, -9, rank=0)})
    assert (status, report["cause"], report["suspect_ranks"]) == (1, "collective_timeout", [5])


@pytest.mark.parametrize(
    ("log", "suspects", "reason"),
    [
        (log_lines.timeouts(0, 1, 2, 4, 5, 6, 7), [3], "its ranks wait in other collectives"),
        (log_lines.steps(1, 500), [], "the log shows that the job went on"),
        (log_lines.failed(0, -9, rank=12), [12], "its job has 8 ranks"),
    ],
)
def test_a_bundle_of_another_moment_or_job_is_set_aside(run, bundle, log, suspects, reason):
    _, report = run({"b": encode_bundle(bundle), "job.log": log})
    assert (report["suspect_ranks"], any(reason in note for note in report["notes"])) == (suspects, True), report


@pytest.mark.parametrize(
    "seed", [seed for seed in range(2 * len(FAULTS)) if FAULTS[seed % len(FAULTS)] not in HARMLESS]
)
def test_beside_logs_and_dumps_it_loses_no_suspect_and_adds_no_innocent(seed):
    incident, job = stalled_job(seed)
    seen, log = whole(job), JobLog()
    for node, text in aftermath.logs_of(job).items():
        log_lines.read(text, f"{node}.log", log)
    analysis = analyse(log, list(aftermath.dumps_of(job).values()), [Saved(seen, "b")])
    assert set(seen.verdict.suspects) <= set(analysis.verdict.suspects) <= incident.may_be_named
    assert analysis.saved.job is seen


@pytest.mark.parametrize(
    ("log", "cause", "suspects"),
    [
        (log_lines.raised(log_lines.OOM, 2), "cuda_oom", [2]),
        (log_lines.failed(2, -9, rank=2), "process_killed", []),
    ],
)
def test_a_checkpoint_is_not_blamed_for_a_later_failure(run, log, cause, suspects):
    checkpoint = whole(stalled(lambda job: job.halt(5, doing="busy"))).bundle
    _, report = run({"b": encode_bundle(checkpoint), "job.log": log})
    assert (report["cause"], report["suspect_ranks"]) == (cause, suspects)


def test_a_stall_that_a_later_bundle_shows_to_have_ended_is_no_failure(run):
    job = stalled()
    first = encode_bundle(whole(job).bundle)
    job.run(15)
    assert run({"a": first, "b": encode_bundle(whole(job).bundle)})[0] == 1
    job.resume()
    job.run(60)
    assert run({"a": first, "b": encode_bundle(whole(job).bundle)})[0] == 0
