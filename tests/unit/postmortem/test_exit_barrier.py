"""torchrun's trouble with the store after its workers have ended is no failure, and hides none."""

import pytest

from lab.log_lines import OOM, failed, raised, read, scan, steps
from nccl_exporter.events.files import LogRead
from nccl_exporter.postmortem.analysis import analyse
from tests.support.exit_barrier import GONE, ON_EACH_LINE, STORE_LOST, at_the_barrier
from tests.support.ranks import Node

ERRORS = (
    GONE,
    "torch.distributed.DistNetworkError: Connection reset by peer",
    "torch.distributed.DistStoreError: wait timeout after 300000ms, keys: /torchelastic/agent/terminal_state/last_member",
    "RuntimeError: Socket Timeout",
    "RuntimeError: Broken pipe",
    "LookupError: timed out waiting for a key in etcd",
)
LEAVING = STORE_LOST + at_the_barrier()
LATE = 'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\nRendezvousTimeoutError\n'


def verdict(text):
    return analyse(read(steps(1, 3) + text), ()).verdict


@pytest.mark.parametrize("prefix", [ON_EACH_LINE, ""])
@pytest.mark.parametrize("error", ERRORS)
def test_no_error_at_the_barrier_is_a_failure(error, prefix):
    assert not verdict(STORE_LOST + at_the_barrier(error, prefix)).failed


@pytest.mark.parametrize("nodes", [2, 200])
@pytest.mark.parametrize("exact", [True, False])
def test_nor_where_many_nodes_mix_their_lines(nodes, exact):
    text = "".join(line * nodes for line in LEAVING.splitlines(keepends=True))
    assert not analyse(read(text, exact=exact), ()).verdict.failed


def test_nor_is_a_rendezvous_that_cannot_be_closed():
    assert not verdict(at_the_barrier(announcement="Error shutting down rendezvous handler")).failed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (raised(OOM, 1) + failed(1, 1, rank=1) + LEAVING, "cuda_oom"),  # Old releases also wait there after a failure.
        (LEAVING + raised(OOM, 1), "cuda_oom"),
        (LEAVING + raised(GONE, 1), "rendezvous_failure"),
        (LEAVING + LATE, "rendezvous_failure"),
        (LEAVING + steps(4, 6) + GONE + "\n", "rendezvous_failure"),
    ],
)
def test_a_real_failure_beside_it_still_counts(text, cause):
    assert (verdict(text).failed, verdict(text).cause) == (True, cause)


@pytest.mark.parametrize(("text", "has_failed"), [(LEAVING, False), (LATE, True)])
def test_the_daemon_exports_no_failure_for_it(text, has_failed):
    node = Node()
    node.apply(LogRead("/tmp/out", (1, 2), tuple(scan(steps(1, 3) + text))))
    node.tick()
    assert bool(node.job.log.failure) == has_failed
    assert bool(node.job.log.failed_at) == has_failed
