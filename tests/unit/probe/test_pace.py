"""The parts of the probe that follow a rank's pace. tests/unit/pace has them together."""

import gc
import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lab.simulation import pace as simulated
from nccl_exporter.pace.peers import Peers, peer_groups
from nccl_probe.probe_parts import garbage, workers
from nccl_probe.probe_parts.activities import spot_of
from nccl_probe.probe_parts.host import Host
from nccl_probe.probe_parts.pace import Attempt
from nccl_probe.probe_parts.pipeline import place_in_pipeline
from nccl_probe.probe_parts.steps import Steps

TORCH = "/venv/lib/python3.11/site-packages/torch"


def optimizer():
    return SimpleNamespace(param_groups=[{"params": []}, {"params": [object()]}])


def test_the_first_optimizer_counts_until_another_takes_over():
    steps, first, second = Steps(), optimizer(), optimizer()
    for each in [first, second, second, second] * 20:
        steps.note(each)
    assert (steps.ends[-1][0], steps.leaders) == (20, 1)
    for _ in range(40):
        steps.note(second)
    assert steps.leaders == 2


@pytest.mark.parametrize("groups", [None, [{}], [{"params": 7}]])
def test_an_odd_optimizer_still_steps(groups):
    steps = Steps()
    steps.note(SimpleNamespace(param_groups=groups))
    assert len(steps.ends) == 1


def test_collections_are_timed_exactly(monkeypatch):
    monkeypatch.setattr(garbage, "monotonic_ns", iter([10**9, 3 * 10**9, 7 * 10**9, 8 * 10**9]).__next__)
    clock = garbage.GarbageClock()
    clock.install()
    callback, seen = gc.callbacks.pop(), []
    for phase in ("start", "stop") * 2:
        callback(phase, {})
        seen.append(clock.seconds())
    assert seen == [0, 2, 2, 3]


def test_an_interrupt_during_a_collection_is_not_lost():
    """Python discards what is raised inside a collector's callback."""
    code = """if True:
        import gc, signal
        from nccl_probe.probe_parts.garbage import GarbageClock
        GarbageClock().install()
        heap = [[] for _ in range(300_000)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        for _ in range(50):
            gc.collect()
        """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == -signal.SIGINT


def activity(*stack, last="work()", on_gpu=False):
    """Of a thread with that stack, the outermost first."""
    found = []

    def look(*_):
        found.append(spot_of(sys._getframe(1), Host(0), on_gpu)[0])

    inner = None
    for file, name in reversed(stack):
        names = {"inner": inner, "work": look, "sleep": look}
        exec(compile(f"def {name}():\n    {'inner()' if inner else last}", file, "exec"), names)
        inner = names[name]
    inner()
    return found[0]


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ([("/app/train.py", "main")], "other"),
        ([(f"{TORCH}/utils/data/dataloader.py", "__next__"), ("/app/data.py", "__getitem__")], "data"),
        ([("/app/train.py", "save_checkpoint"), (f"{TORCH}/distributed/distributed_c10d.py", "barrier")], "checkpoint"),
        ([(f"{TORCH}/serialization.py", "save")], "checkpoint"),
        ([(f"{TORCH}/utils/checkpoint.py", "checkpoint"), ("/app/model.py", "forward")], "other"),
        ([(f"{TORCH}/_dynamo/convert_frame.py", "__call__")], "compile"),
        ([(f"{TORCH}/_dynamo/eval_frame.py", "compile_wrapper"), ("/app/model.py", "forward")], "other"),
        ([("/app/train.py", "evaluate"), (f"{TORCH}/utils/data/dataloader.py", "__next__")], "evaluation"),
        ([(f"{TORCH}/distributed/distributed_c10d.py", "all_reduce")], "communication"),
    ],
)
def test_the_activity_follows_from_the_stack(stack, expected):
    assert activity(*stack) == expected


def test_on_a_gpu_a_call_is_the_hosts_own_time_only_if_it_cannot_be_a_wait_for_the_gpu():
    stack = "/app/train.py", "main"
    assert [activity(stack, last=last, on_gpu=True) for last in ("work()", "sleep(1)")] == ["call", "other"]


def test_the_activities_add_up_to_the_time():
    late, peer = simulated.probes(simulated.slowed(simulated.COLLECT, 0.25, [0], onset=0), 200, ranks=2)
    assert sum(late.totals().values()) == pytest.approx(200, abs=3)
    assert (late.totals()["gc"], peer.totals()["gc"]) == (pytest.approx(40, abs=1), 0)
    assert peer.totals()["communication"] == pytest.approx(40, abs=4)


def test_a_new_attempt_is_not_compared_with_the_last():
    [probe] = simulated.probes(simulated.slowed(simulated.LOAD, 0, ()), 200, ranks=1)
    assert json.loads(probe.encoded)["best"]
    probe.attempt = Attempt(probe.attempt.world)
    probe.look(201)
    assert json.loads(probe.encoded) == {}


@pytest.mark.parametrize(
    ("syscall", "expected"),
    [
        ("7 0x7f 0x1 0x1388 0x0", True),
        ("7 0x7f 0x1 0xea60 0x0", False),
        ("0 0x3 0x1 0x1388 0x0", False),
        ("running", False),
    ],
)
def test_a_worker_is_idle_only_while_it_polls_for_a_task(syscall, expected, monkeypatch):
    monkeypatch.setattr(workers, "_POLL", "7")
    assert workers.is_idle(syscall) == expected


def test_the_profile_stays_bounded_where_every_sample_is_at_a_new_line():
    def job(rank, step, now):
        return [(("other", tuple((f"/app/{'x' * 300}.py", "f", step + depth) for depth in range(16))), 0.2)]

    [probe] = simulated.probes(job, 1000, ranks=1)
    assert 1000 < len(probe.encoded) < 100_000


def group(members, description="", partners=()):
    places = {rank: place for place, rank in enumerate(members)}
    return SimpleNamespace(members=places, description=description, mixed=False, partners=set(partners))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([group(range(8))], {"sends": False, "partners": []}),
        ([group(range(8)), group([1, 5], "mesh_pp")], {"sends": True, "stage": 1}),
        ([group([1, 3, 5, 7], partners=[3])], {"sends": True, "stage": 2}),
        ([group([4, 5], "CONTEXT_PARALLEL_GROUP", partners=[4])], {"sends": False, "partners": []}),
        ([group(range(8), partners=[7, 3])], {"sends": True, "partners": [3, 7]}),
    ],
)
def test_the_stage_of_rank_5(groups, expected):
    assert place_in_pipeline(groups, 5, 8) == expected


def test_stages_in_the_worlds_group_are_told_by_partners_and_only_with_every_rank_in_sight():
    partners = {0: (2,), 1: (3,), 2: (), 3: (1,)}
    paces = {rank: SimpleNamespace(stage=None, sends=True, partners=own) for rank, own in partners.items()}
    assert peer_groups(paces, sees_all=True) == [Peers([0, 1], 0), Peers([2, 3], 1)]
    assert peer_groups(paces, sees_all=False) == [Peers([rank]) for rank in range(4)]
