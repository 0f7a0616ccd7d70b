import os
import sys
from types import SimpleNamespace

import pytest

from nccl_probe.probe_parts.settings import OVERLAP_NOTE, Settings

NEW, OLD = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
ONE_CONNECTION = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


@pytest.fixture
def applied(monkeypatch):
    def apply(variables, version="2.14.1"):
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
        monkeypatch.setattr(os, "environ", dict(variables))
        settings = Settings()
        settings.apply()
        return settings

    return apply


@pytest.mark.parametrize(
    ("version", "before", "added", "ring"),
    [
        ("2.5.1", {}, {OLD: "512"}, 512),
        ("2.6.0", {NEW: "9000"}, {OLD: "512"}, 512),
        ("2.10.0a0+git1", {}, {NEW: "512"}, 512),
        ("2.10.0", {OLD: "9000"}, {}, 9000),
        ("2.11.0", {}, {}, 2000),
        ("2.14.1", {NEW: "0", OLD: "9000"}, {NEW: "512"}, 512),
    ],
)
def test_the_recorder_may_be_switched_on_and_is_never_shrunk(applied, version, before, added, ring):
    assert (applied(before, version).ring, os.environ) == (ring, before | added)


@pytest.mark.parametrize("name", ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"])
@pytest.mark.parametrize("value", ["1", "true", "TRUE", "t", "Y", "yes", "0", "false", "No"])
def test_blocking_wait_in_any_spelling(applied, name, value):
    assert applied({name: value}).blocking_wait == (value.lower() not in ("0", "false", "no"))


@pytest.mark.parametrize(
    ("variables", "timed", "note"),
    [
        ({}, False, None),
        ({"NCCL_EXPORTER_TIMING": "0"}, False, None),
        ({"NCCL_EXPORTER_TIMING": "1"}, True, None),
        ({"NCCL_EXPORTER_TIMING": "1", "TORCH_NCCL_ENABLE_TIMING": "0"}, False, None),
        ({"NCCL_EXPORTER_TIMING": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}, True, None),
        ({"NCCL_EXPORTER_TIMING": "1", **ONE_CONNECTION}, False, OVERLAP_NOTE),
        ({"NCCL_EXPORTER_TIMING": "run", "TORCH_NCCL_ENABLE_TIMING": "1", **ONE_CONNECTION}, False, OVERLAP_NOTE),
        ({"NCCL_EXPORTER_TIMING": "1", "TORCH_NCCL_ENABLE_TIMING": "1", **ONE_CONNECTION}, True, None),
    ],
)
def test_timing_is_on_when_asked_for_unless_it_costs_overlap_and_the_jobs_own_choice_stands(
    applied, variables, timed, note
):
    settings = applied(variables)
    assert (settings.timed, os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1", settings.note) == (timed, timed, note)
