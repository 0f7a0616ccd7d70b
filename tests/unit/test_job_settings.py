"""Which of a job's variables and its pods' annotations counts, as docs/configuration.md has it."""

import re

import msgspec
import pytest

from lab.reference import DOCS
from nccl_exporter.events.schedulers import PodsSeen
from nccl_exporter.outputs.summary import summarise
from nccl_exporter.sources.kubernetes.objects import ApiPod, describe
from tests.support.kubernetes_api import api_pod, uid
from tests.support.ranks import Node

EXAMPLES = [
    [cell.strip(" `") for cell in row.split("|")]
    for row in re.findall(r"(?m)^\|( `(?:stall-after|paging)` .*)\|$", (DOCS / "configuration.md").read_text())
]


def in_force(setting, *pods):
    """Each pod has one rank, and is given as its variable and its annotation."""
    node, seen = Node(), []
    for number, (variable, annotation) in enumerate(pods):
        annotations = {f"nccl-exporter/{setting}": annotation} if annotation else {}
        seen.append(describe(msgspec.convert(api_pod(number, annotations=annotations), ApiPod))[0])
        env = {f"NCCL_EXPORTER_{setting.upper().replace('-', '_')}": variable} if variable else {}
        node.launch(1, world=len(pods), first=number, env=env, pod_uid=uid(number))
    node.apply(PodsSeen(tuple(seen)))
    node.tick(2)
    if setting == "paging":
        return "pages" if node.scrape().value("nccl_job_paging_enabled") else "muted"
    return f"{node.scrape().value('nccl_stall_threshold_seconds'):g} s"


def test_the_documented_examples():
    assert {setting for setting, *_ in EXAMPLES} == {"stall-after", "paging"}
    assert [[setting, *pod, in_force(setting, pod)] for setting, *pod, _ in EXAMPLES] == EXAMPLES


@pytest.mark.parametrize(
    ("setting", "pods", "expected"),
    [
        ("stall-after", [("1m", ""), ("2m", "")], "120 s"),
        ("stall-after", [("", "2m"), ("", "1m")], "120 s"),
        ("stall-after", [("5m", ""), ("", "1m")], "60 s"),
        ("paging", [("", "true"), ("0", "")], "muted"),
        ("paging", [("1", ""), ("", "false")], "muted"),
    ],
)
def test_pods_of_one_job_that_differ(setting, pods, expected):
    assert in_force(setting, *pods) == expected


@pytest.mark.parametrize("text", ["5min", "5 min", "5 Minutes", "300sec", "4m 60s", "'5m'", "5:00", "00:05:00", "300"])
def test_the_usual_spellings_of_a_duration(text):
    assert in_force("stall-after", (text, "")) == in_force("stall-after", ("", text)) == "300 s"


def test_status_gives_the_threshold_and_what_cannot_be_read():
    node = Node()
    node.launch(env={"NCCL_EXPORTER_STALL_AFTER": "5 mn", "NCCL_EXPORTER_PAGING": "off"})
    node.tick(2)
    assert list(summarise(node.snapshot).jobs[0].notices()) == [
        (
            "Threshold: 10 s without progress; NCCL_EXPORTER_STALL_AFTER changes it. It is muted, and raises no alert.",
            False,
        ),
        ("NCCL_EXPORTER_STALL_AFTER is ignored: it must be a duration above zero, such as 90s or 5m.", True),
    ]
    assert {refusal.reason for refusal in node.state.take_refusals()} == {"bad_setting"}


def test_a_pod_gives_its_queue_and_owner_by_a_label_or_an_annotation():
    pod = api_pod(1, labels={"kueue.x-k8s.io/queue-name": "batch"}, annotations={"nccl-exporter/owner": "vision"})
    described, _ = describe(msgspec.convert(pod, ApiPod))
    assert (described.owner, described.queue) == ("vision", "batch")
