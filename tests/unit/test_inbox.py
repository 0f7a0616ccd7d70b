import threading

from nccl_exporter.daemon.inbox import Inbox
from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import Progress, Timeout


def test_readings_coalesce_and_failures_all_arrive():
    inbox, failure = Inbox(), Dropped("logs", "binary")
    for event in (CollectorHealth("logs", True), failure, failure, CollectorHealth("logs", False)):
        inbox.put(event)
    assert inbox.take(0) == [CollectorHealth("logs", False), failure, failure]


def test_reads_that_found_nothing_coalesce_by_file():
    inbox, found = Inbox(), LogRead("a.log", (1, 1), (Timeout(),))
    empty, other = LogRead("a.log", (1, 1), ()), LogRead("b.log", (1, 2), ())
    for event in (empty, found, empty, found, other):
        inbox.put(event)
    assert inbox.take(0) == [empty, found, found, other]


def test_a_full_queue_holds_its_source_back_and_loses_nothing():
    inbox, taken = Inbox(capacity=4), []
    source = threading.Thread(target=lambda: [inbox.put(Dropped("logs", "binary", count)) for count in range(100)])
    source.start()
    while len(taken) < 100:
        batch = inbox.take(30)
        assert 0 < len(batch) <= 4
        taken += batch
    source.join()
    assert [event.count for event in taken] == list(range(100))


def test_waking_ends_one_wait_for_events():
    inbox = Inbox()
    inbox.wake()
    assert inbox.take(3600, until_half_full=True) == []


def test_steps_wake_nobody_and_still_never_fill_the_queue_for_good():
    inbox, taken, step = Inbox(capacity=8), [], LogRead("a.log", (1, 1), (Progress(step=1),))
    source = threading.Thread(target=lambda: [inbox.put(step) for _ in range(100)] and inbox.close())
    source.start()
    while len(taken) < 100:
        taken += inbox.take(3600)
    source.join()
    assert taken == [step] * 100
