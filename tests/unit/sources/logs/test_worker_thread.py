import threading
import time

from nccl_exporter.sources.logs.worker_thread import HUNG_SECONDS, WorkerThread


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


def test_a_thread_has_hung_only_when_it_stays_at_one_path():
    thread, work = WorkerThread(), Blocked()
    thread.start(work)
    work.entered.wait()
    assert thread.problem(0) is None
    work.touching = "/nfs/b.log"
    assert thread.problem(HUNG_SECONDS) is None
    assert "/nfs/b.log does not answer" in thread.problem(2 * HUNG_SECONDS)
    work.released.set()
    thread.stop()
    thread.join(time.monotonic() + 30)
    assert work.closed
    assert thread.problem(3 * HUNG_SECONDS) is None
