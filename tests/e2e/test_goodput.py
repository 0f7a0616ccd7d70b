"""The command, on a real Prometheus that holds ten hours of recorded series."""

import csv
import json
import time

import pytest

from lab.backfill import backfill
from lab.goodput import goodput, rows_of
from lab.prometheus import Prometheus
from lab.servers import free_port
from nccl_exporter.goodput.phases import GPU_SECONDS, HAPPENINGS, HEARTBEAT, Phase

FORMULA = '=HYPERLINK("x", "[bold]a,b")'
HOURS = {
    ("research", "llama"): {"training": 60, "redone": 12, "checkpointing": 8},
    ("research", "steady"): {"training": 500, "waiting": 1},
    ("vision", FORMULA): {"training": 1, "stalled": 30, "paused": -0.01},
}
EVENTS = {
    ("research", "llama"): {"save": 12, "rank_save": 96, "failure": 6},
    ("vision", FORMULA): {"save": 9, "rank_save": 9, "failure": 1, "failure_without_steps": 1},
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    now = int(time.time())
    turns = [at for at in range(now - 36_000, now, 30) if not now - 7200 < at < now - 3600]

    def each(name, label, figures, scale):
        for (namespace, job), amounts in figures.items():
            labels = {"cluster": "east", "training_namespace": namespace, "training_job": job}
            for key, amount in amounts.items():
                yield name, labels | {label: key}, [(now - ago, amount * scale / 2) for ago in (30_000, 1200)]

    heartbeat = HEARTBEAT, {"cluster": "east"}, [(at, at) for at in turns]
    series = heartbeat, *each(GPU_SECONDS, "phase", HOURS, 3600), *each(HAPPENINGS, "event", EVENTS, 1)
    with Prometheus(rules=(), storage=backfill(tmp_path_factory.mktemp("past"), series)) as prometheus:
        yield prometheus.url


def test_jobs_come_worst_first_with_every_phase(url):
    rows = rows_of(url, "--by=job")
    assert [(row["training_job"], row["goodput"]) for row in rows] == [
        (FORMULA, 0.0323),
        ("llama", 0.75),
        ("steady", 0.998),
    ]
    assert rows[1]["gpu_hours"] == dict.fromkeys(Phase, 0) | HOURS["research", "llama"]
    assert [row["redone_is_known"] for row in rows] == [False, True, True]
    # A save takes 300 s, and the job trains for 5,400 s between failures.
    assert [row["best_checkpoint_interval_seconds"] for row in rows] == [None, 1800, None]


def test_namespaces_add_up_their_jobs_in_the_period(url):
    rows = rows_of(url, "--since=1h", "--cluster=east")
    assert [(row["training_namespace"], row["gpu_hours"]["training"]) for row in rows] == [
        ("vision", 0.5),
        ("research", 280),
    ]


def test_the_text_names_the_largest_loss_and_says_what_is_not_counted(url):
    heading, worst, *_ = lines = goodput(url, "--by=job", "--since=1w").stdout.splitlines()
    cells = dict(zip(heading.split()[1:], worst.removeprefix(f"vision/{FORMULA}").split(), strict=True))
    assert cells.items() >= {"LOST": "30.0", "STALLED": "96.8%", "REDONE": "?", "PAUSED": "-"}.items()
    beginnings = (
        f"The largest loss is stalled: 30.0 GPU-hours hanging, 30.0 of them in vision/{FORMULA}. Let the responder",
        "research/llama saved every 45 min of training, and failed 6 times. Saving every 30 min would lose least.",
        "Prometheus holds only the last 10 h of the 7 d asked for.",
        "Prometheus recorded nothing for about ",
        "Redone is not known for 1 job that",
    )
    assert [line[: len(words)] for line, words in zip(lines[-5:], beginnings, strict=True)] == list(beginnings)


def test_a_period_that_is_held_whole_has_no_caveat_of_its_own(url):
    said = json.loads(goodput(url, "--since=50m", "--format=json").stdout)
    assert [caveat.split()[0] for caveat in said["caveats"]] == ["Redone"]


def test_a_name_stays_text_in_csv(url):
    done = goodput(url, "--by=job", "--format=csv")
    worst, *_ = csv.DictReader(done.stdout.splitlines())
    assert (worst["training_job"], worst["stalled_gpu_hours"], worst["redone_is_known"]) == (
        f"'{FORMULA}",
        "30.0",
        "False",
    )
    assert "holds only the last 10 h" in done.stderr


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--cluster=west", "holds no account of cluster 'west'"),
        ("--since=yesterday", "is not a duration"),
        ("--since=99999d", "ten years"),
        (f"--prometheus=http://127.0.0.1:{free_port()}", "cannot ask the Prometheus"),
    ],
    ids=["cluster", "words", "too long", "nobody there"],
)
def test_what_cannot_be_answered_is_one_line(url, flag, words):
    done = goodput(url, flag)
    assert (done.returncode, done.stdout, words in done.stderr, done.stderr.count("\n")) == (2, "", True, 1)
