"""The kinds of simulated incident: what each does to a job, whom it should get named, and how soon."""

from collections.abc import Callable
from typing import NamedTuple

from lab.simulation.node import UNUSED_PORT, USED_PORT
from lab.simulation.schedule import Counts

SURE, UNSURE = 60, 150
SHORT_TIMEOUT = 220.0
# The page is due at half the timeout, and comes with the next evaluation of the rules.
HALF_THE_TIMEOUT = SHORT_TIMEOUT / 2 + 15


class Strike:
    """Each method befalls the job now. By default the culprit, and it alone, is to be named."""

    def __init__(self, job, culprit, chance):
        self.job, self.culprit, self.chance = job, culprit, chance
        self.node = job.workers[culprit].node
        self.siblings = [worker.rank for worker in job.workers if worker.node is self.node]
        self.culprits, self.holding_up = {culprit}, set()
        self.broken_node = self.lost_node = None

    def _elsewhere(self):
        return self.chance.choice([worker for worker in self.job.workers if worker.node is not self.node])

    def hang(self):
        self.job.halt(self.culprit)

    def stop(self):
        self.job.halt(self.culprit, doing="stopped")

    def kill(self):
        self.job.kill(self.culprit)

    def kill_and_siblings(self):
        self.job.kill(self.culprit, logged=True)
        for rank in set(self.siblings) - self.culprits:
            self.job.kill(rank, after=self.chance.uniform(0.1, 5), exit_code=-15, logged=True)

    def kill_and_peer_crashes(self):
        # An exporter may notice an exit up to a second late, so the victim's can look the earlier.
        self.job.kill(self.culprit, after=self.chance.uniform(0, 1))
        self.job.kill(self._elsewhere().rank, after=self.chance.uniform(0.1, 1.5), exit_code=1)

    def two_hangs(self):
        self.culprits.add(self._elsewhere().rank)
        self.job.halt(*sorted(self.culprits))

    def node_lost(self):
        self.culprits, self.holding_up, self.lost_node = set(), set(self.siblings), self.node.name
        self.job.halt(*self.siblings)
        for rank in self.siblings:
            self.job.kill(rank)
        self.node.reachable = False

    def node_lost_and_peer_crashes(self):
        self.node_lost()
        self.job.kill(self._elsewhere().rank, after=self.chance.uniform(0.1, 2), exit_code=1)

    def odd_call(self):
        self.job.mismatch(self.culprit)

    def tie(self):
        self.culprits = set()
        ranks = range(len(self.job.workers))
        self.job.mismatch(*self.chance.sample(ranks, len(ranks) // 2))

    def cycle(self):
        self.culprits = set()
        self.job.swap_order(self.culprit)

    def gpu_hang_timed(self):
        self.job.hang_gpu(self.culprit)

    def gpu_hang_untimed(self):
        self.culprits = set()
        self.job.hang_gpu(self.culprit)

    def long_evaluation(self):
        self.job.halt(self.culprit, doing="computing")

    def left_behind(self):
        self.job.block_driver(self.culprit)

    def unseen_wait(self):
        self.job.halt_unseen(self.culprit, others="unseen")

    def graph_replay(self):
        self.job.halt_unseen(self.culprit, others="computing")

    def late_start(self):
        self.job.hold_start(self.culprit)

    def network(self):
        """A port that carried nothing flaps too."""
        self.culprits = set()
        self.job.hang_network(self.culprit)
        self._elsewhere().node.port_errors[UNUSED_PORT] += 1

    def port_down(self):
        self.network()
        self.node.port_errors[USED_PORT] += 1
        self.broken_node = self.node.name

    def switch_down(self):
        self.network()
        for node in (self.node, self._elsewhere().node):
            node.port_errors[USED_PORT] += 1

    def xid(self):
        self.job.hang_network(self.culprit)
        self.node.raise_xid(self.job.workers[self.culprit].local_rank, self.job.now)
        self.broken_node = self.node.name

    def starved(self):
        self.job.starve(self.culprit)

    def hang_and_poller(self):
        """Another rank waits for a file that the culprit has yet to write."""
        poller = self._elsewhere()
        self.job.starve(self.culprit)
        self.job.frozen[poller.rank] = Counts()
        self.job.workers[self.culprit].doing, poller.doing = "stuck", "polling"

    def debugger(self):
        self.job.halt(self.culprit, doing="debugger")

    def checkpoint(self):
        self.job.halt(self.culprit, doing="busy")

    def uneven_all_to_all(self):
        """A slow one, whose ranks pass different sizes, which the probe leaves out."""
        self.culprits = set()
        self.job.mismatch(*range(len(self.job.workers)), change={"op": "all_to_all", "shape": None})

    def slow_first_collective(self):
        self.culprits = set()
        self.job.hold_start(None)

    def graph_loop(self):
        """Every rank replays graphs, and logs nothing."""
        self.culprits = set()
        self.job.halt_unseen(None, others="computing")


class Kind(NamedTuple):
    strike: Callable[[Strike], None]
    paged_within: float | None = SURE  # where the table of who is named holds; None for what must not page
    lasts: int | None = None  # seconds, if it ends by itself
    timed: bool | None = None  # None: by chance
    at_start: bool = False
    has_recorder: bool = True
    timeout: float = 600.0


KINDS = {
    "hang": Kind(Strike.hang),
    "stop": Kind(Strike.stop),
    "kill": Kind(Strike.kill),
    "kill_and_siblings": Kind(Strike.kill_and_siblings),
    "kill_and_peer_crashes": Kind(Strike.kill_and_peer_crashes, UNSURE),
    "two_hangs": Kind(Strike.two_hangs),
    "odd_call": Kind(Strike.odd_call),
    "tie": Kind(Strike.tie),
    "cycle": Kind(Strike.cycle),
    "gpu_hang_timed": Kind(Strike.gpu_hang_timed, timed=True),
    "long_evaluation": Kind(Strike.long_evaluation, HALF_THE_TIMEOUT, timeout=SHORT_TIMEOUT),
    "left_behind": Kind(Strike.left_behind),
    "unseen_wait": Kind(Strike.unseen_wait, UNSURE),
    "no_recorder": Kind(Strike.unseen_wait, UNSURE, has_recorder=False),
    "graph_replay": Kind(Strike.graph_replay, UNSURE),
    "port_down": Kind(Strike.port_down),
    "xid": Kind(Strike.xid),
    "late_start": Kind(Strike.late_start, HALF_THE_TIMEOUT, at_start=True, timeout=SHORT_TIMEOUT),
    "gpu_hang_untimed": Kind(Strike.gpu_hang_untimed, UNSURE, timed=False),
    "network": Kind(Strike.network, UNSURE),
    "switch_down": Kind(Strike.switch_down, UNSURE),
    "node_lost": Kind(Strike.node_lost, UNSURE),
    "node_lost_and_peer_crashes": Kind(Strike.node_lost_and_peer_crashes, UNSURE),
    "dead_socket": Kind(Strike.starved, UNSURE),
    "hang_and_poller": Kind(Strike.hang_and_poller),
    "all_spin": Kind(Strike.graph_loop, HALF_THE_TIMEOUT + 15, timeout=SHORT_TIMEOUT),
    "idle_server": Kind(Strike.starved, None, lasts=170, timeout=86400.0),
    "rollouts": Kind(Strike.starved, None, lasts=100),
    "debugger": Kind(Strike.debugger, None, lasts=170),
    "pause": Kind(Strike.hang, None, lasts=20),
    "checkpoint": Kind(Strike.checkpoint, None, lasts=100),
    "evaluation": Kind(Strike.long_evaluation, None, lasts=100),
    "uneven_all_to_all": Kind(Strike.uneven_all_to_all, None, lasts=70),
    "slow_first_collective": Kind(Strike.slow_first_collective, None, lasts=160, at_start=True),
    "graph_loop": Kind(Strike.graph_loop, None, lasts=160),
}
DOUBLE_FAULTS = ("kill_and_peer_crashes", "two_hangs")
SINGLE_FAULTS = ("hang", "stop", "kill", "kill_and_siblings")
HARMLESS = tuple(name for name, kind in KINDS.items() if kind.paged_within is None)
