import bz2
import gzip
import io
import json
import lzma
import pickle
import zipfile

import pytest

from lab.dumps import document, entry
from lab.log_lines import GLOO_TIMEOUT, OOM, raised, steps, timeouts
from nccl_exporter.cli import main
from nccl_exporter.commands import analyze
from nccl_exporter.events.logs import Cause
from nccl_exporter.outputs.report_advice import ADVICE

HANG = steps(1, 42) + timeouts(0, 1, 3)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path, capsys):
    def run(files, *words):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["analyze", *(words or ["--format", "json", *files])])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out.startswith("{") else out or err

    return run


def test_json_has_the_contracts_keys(run):
    status, report = run({"job.log": HANG})
    assert status == 1
    assert [report[key] for key in ("schema_version", "failed", "cause", "suspect_ranks", "last_step")] == [
        1,
        True,
        "collective_timeout",
        [2],
        42,
    ]
    assert report["timeouts"][1] == {
        "rank": 1,
        "group": "0",
        "group_rank": 1,
        "seq": 100,
        "op": "ALLREDUCE",
        "timeout_ms": 600000,
    }
    assert report["seqnums"][1] == {
        "rank": 1,
        "group": "0",
        "group_rank": 1,
        "last_enqueued": 102,
        "last_completed": 99,
    }
    assert report["evidence"][0] == {
        "file": "job.log",
        "line": 43,
        "text": "ranks 0-1,3 timed out after 600 s in ALLREDUCE 100",
    }


def test_text_leads_with_the_verdict_and_folds_equal_ranks(run):
    _, text = run({"job.log": HANG}, "job.log")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "FAILED: a collective timed out (collective_timeout)"
    assert lines[1].startswith("Suspect: rank 2, assuming")
    assert lines[2] == "Why: ranks 0-1,3 timed out after 600 s in ALLREDUCE 100; rank 2 logged no timeout"
    assert {"0-1,3 timed out in ALLREDUCE 100 99/102", "2 suspect - -", "Next steps"} <= set(lines)


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)


def test_healthy_job_exits_with_0(run):
    log = steps(1, 5) + "Training completed\n"
    assert run({"job.log": log}, "job.log") == (0, "OK: no failure found\nLast step: 5\n")


def test_a_log_that_just_stops_may_be_a_hang(run):
    status, text = run({"job.log": steps(1, 5)}, "job.log")
    assert status == 0
    assert "does not rule out a hang" in text


def test_counters_of_several_groups_are_labelled(run):
    _, text = run({"job.log": timeouts(0) + timeouts(1, seq=7, group="4(tp)")}, "job.log")
    assert "group 4: 6/9" in text


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.decode().encode("utf-16-be"),
        lambda data: gzip.compress(data.decode().encode("utf-16-le")),
        lambda data: b"\0" * 9000 + b"caf\xe9 " + data,
    ],
)
def test_any_way_of_saving_gives_the_same_report(run, save):
    assert run({"job.log": save(HANG.encode())}) == run({"job.log": HANG})


def test_standard_input(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(HANG.encode()))))
    assert run({}, "--format", "json", "-")[1]["suspect_ranks"] == [2]


def test_a_log_too_long_for_a_paste_keeps_its_line_numbers(run):
    _, report = run({"job.log": ("x" * 99 + "\n") * 30_000 + HANG})
    assert (report["evidence"][0]["line"], report["last_step"]) == (30_043, 42)


def test_a_cut_archive_gives_what_it_has_and_says_so(run):
    _, report = run({"job.gz": gzip.compress((HANG + steps(1, 1) * 9).encode())[:-8]})
    assert (report["suspect_ranks"], report["notes"]) == ([2], ["job.gz: the compressed data is cut short or damaged"])


def test_a_folder_is_read_without_its_code_and_checkpoints(run):
    files = {
        "run/a/out.txt": steps(1, 5),
        "run/train.py": f"{OOM}\n",
        "run/weights": bytes(range(256)) * 9,
        "run/.git/x": OOM,
    }
    status, report = run(files, "--format", "json", "run")
    assert (status, report["last_step"], report["notes"]) == (0, 5, [])


def test_error_files_take_their_rank_from_their_folder(run):
    record = json.dumps({"message": {"message": GLOO_TIMEOUT, "extraInfo": {"py_callstack": raised(GLOO_TIMEOUT)}}})
    files = {f"logs/x/attempt_0/{rank}/error.json": record for rank in (0, 1, 3)}
    _, report = run(files, "--format", "json", "logs")
    assert ([row["rank"] for row in report["timeouts"]], report["suspect_ranks"]) == ([0, 1, 3], [2])


def dumps(culprit):
    entries = {rank: [entry(99), *[entry(100, done=False)] * (rank != culprit)] for rank in range(4)}
    return {f"trace_rank_{rank}": pickle.dumps(document(*entries[rank]), 2) for rank in entries}


def test_dumps_name_the_rank_that_logs_cannot(run):
    _, report = run({"job.log": timeouts(0), **dumps(2)})
    assert (report["cause"], report["suspect_ranks"], len(report["seqnums"])) == ("collective_timeout", [2], 4)


def test_a_logged_cause_beats_the_waiting_in_dumps(run):
    _, report = run({"job.log": raised(OOM, 2), **dumps(2)})
    assert (report["cause"], report["suspect_ranks"]) == ("cuda_oom", [2])


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("job.log", HANG)
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "No such file"), (b"", "empty"), (b" \r\n", "empty"), (bytes(range(256)) * 9, "binary"), (zipped(), "unpack"), (b'{"pg_status":{', "cut short")],
    ids=["missing", "empty", "blank", "binary", "zip", "cut dump"],
)  # fmt: skip
def test_unusable_input_is_one_line_and_exit_2(run, content, reason):
    status, message = run({} if content is None else {"job.log": content}, "job.log")
    assert (status, message.count("\n")) == (2, 1)
    assert reason in message


def test_a_crash_is_exit_2(run, monkeypatch):
    monkeypatch.setattr(analyze, "analyse", lambda *_: 1 / 0)
    assert run({"job.log": HANG}) == (2, "nccl-exporter analyze: ZeroDivisionError: division by zero\n")


def test_a_jobs_text_cannot_drive_the_terminal_or_leak_a_token(run):
    _, text = run({"a\x1b.log": raised("ValueError: \x1b]0;title\x07 TOKEN=hunter2", 1)}, "a\x1b.log")
    assert "raised ValueError: ?]0;title? TOKEN=***" in text
    assert "\x1b" not in text


def test_own_step_pattern(run):
    _, report = run(
        {"job.log": "tick 17\n"}, "--format", "json", "--logs.step-pattern", r"tick (?P<step>\d+)", "job.log"
    )
    assert report["last_step"] == 17
