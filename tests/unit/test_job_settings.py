"""Which of a job's variables and its pods' annotations counts, as docs/configuration.md has it."""

import re

import msgspec
import pytest

from lab.reference import DOCS
from nccl_exporter.events.schedulers import PodsSeen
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
