"""What reading a recorder's entries may not do to a healthy rank."""

import gc
import pickle
import sys

import pytest

from lab.fake_torch import FakeNccl
from nccl_probe.probe_parts.gloo import Gloo, GlooGroup
from nccl_probe.probe_parts.groups import Place
from nccl_probe.probe_parts.host import Host
from nccl_probe.probe_parts.recorder import Recorder
from nccl_probe.probe_parts.settings import Settings


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_full_ring_is_loaded_with_no_run_of_garbage_collections(is_timed):
    torch = FakeNccl(ring=5000)
    torch.run(5000)
    document = pickle.loads(torch.dump(True, False, False))
    for entry in document["entries"] if is_timed else ():
        entry.update(duration_ms=1.0 + entry["record_id"], time_created_ns=1)
    raw, collections = pickle.dumps(document), []
    gc.collect()
    gc.callbacks.append(count := lambda phase, _: collections.append(phase))
    try:
        [newest] = Recorder(lambda *_: raw).entries(newest=10).values()
    finally:
        gc.callbacks.remove(count)
    assert (len(newest), collections.count("start") <= 1, gc.isenabled()) == (10, True, True)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_the_job_had_it_even_after_an_error(is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    with pytest.raises(pickle.UnpicklingError):
        Recorder(lambda *_: b"\xff").entries()
    assert gc.isenabled() == is_enabled


def test_gloo_needs_its_entries_read_only_until_its_counters_can_be_followed():
    torch, needs = FakeNccl(), []
    gloo = Gloo("gloo", torch.dump, Settings())
    gloo.groups = [GlooGroup(Place(torch.groups["0"], torch.c10d._world, "cpu", "0"))]
    for collectives in (2, 0, 2, 10, 10):
        torch.run(collectives, title="gloo:all_reduce")
        gloo.look(now=0)
        needs.append(gloo.needs_entries())
        gloo.read()
        gloo.look(now=0)
    assert (needs, gloo.groups[0].completed) == ([True, False, True, True, False], 24)


def test_no_bytecode_runs_while_stacks_are_taken_with_the_collector_off():
    """Another thread could run there, and fork, or switch the collector on under this one."""
    seen = set()

    def note(frame, *_):
        frame.f_trace_opcodes = True
        seen.add(gc.isenabled())
        return note

    sys.settrace(note)
    try:
        Host(0).training_frame()
    finally:
        sys.settrace(None)
    assert seen == {True}
