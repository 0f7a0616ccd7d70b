import threading
import time

from nccl_exporter.sources.logs.lane import HUNG_SECONDS, Lane


class Blocked:
    touching = "/nfs/a.log"

    def __init__(self):
        self.entered, self.released, self.closed = threading.Event(), threading.Event(), False

    def step(self, now):
        self.entered.set()
        self.released.wait()
        return 60.0

    def close(self):
        self.closed = True


def test_a_lane_has_hung_only_when_it_stays_at_one_path():
    lane, work = Lane(), Blocked()
    lane.start(work)
    work.entered.wait()
    assert lane.problem(0) is None
    work.touching = "/nfs/b.log"
    assert lane.problem(HUNG_SECONDS) is None
    assert "/nfs/b.log does not answer" in lane.problem(2 * HUNG_SECONDS)
    work.released.set()
    lane.stop()
    lane.join(time.monotonic() + 30)
    assert work.closed
    assert lane.problem(3 * HUNG_SECONDS) is None
