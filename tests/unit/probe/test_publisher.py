import os

import msgspec
import pytest

from nccl_exporter import limits
from nccl_exporter.events.probe import ProbeRecord
from nccl_exporter.identity import environment
from nccl_exporter.parsers.probe_record import parse_record
from nccl_probe.probe_parts import publisher as publishing
from nccl_probe.probe_parts import wire, world


@pytest.fixture
def publisher(monkeypatch):
    monkeypatch.setattr(publishing, "name_thread", lambda name: None)
    return publishing.Publisher()


def test_what_the_probe_writes_is_what_the_daemon_reads(publisher, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_EXPORTER_PROBE_DIR", str(tmp_path))
    expected = ProbeRecord(pid=1, start_ticks=2, written=3, rank=0, world_size=1)
    publisher.open()
    publisher.write({"padding": "x" * 5000})
    publisher.write(msgspec.json.decode(msgspec.json.encode(expected)))
    (path,) = tmp_path.iterdir()
    assert parse_record(path.read_bytes()) == expected
    publisher.unlink()
    publisher.forget()
    assert not path.exists()


def test_the_probe_never_writes_to_a_descriptor_that_the_job_has_reused(publisher, tmp_path):
    publisher.open()
    (descriptor,) = publisher.files
    with open(tmp_path / "checkpoint", "wb") as checkpoint:
        os.dup2(checkpoint.fileno(), descriptor)
        with pytest.raises(RuntimeError):
            publisher.write({})
    os.close(descriptor)
    assert (tmp_path / "checkpoint").read_bytes() == b""


def test_the_probe_sends_only_what_the_daemon_keeps():
    assert set(world.ENV_NAMES) <= environment.KEPT
    assert wire.MAX_GROUPS == limits.GROUPS_PER_RANK


def test_a_counter_of_minus_one_is_none_yet_and_costs_no_record():
    group = {"name": "0", "torch_name": "0", "size": 1, "enqueued": -1, "completed": -1}
    record = {"pid": 1, "start_ticks": 2, "written": 3, "rank": 0, "world_size": 1, "groups": [group]}
    assert [(each.enqueued, each.completed) for each in parse_record(wire.encode(record)).groups] == [(0, 0)]
