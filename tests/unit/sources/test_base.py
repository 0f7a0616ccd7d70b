"""The table of sources, and their heartbeat."""

import threading
from types import SimpleNamespace

import pytest

from nccl_exporter.collectors import COLLECTORS, build_sources
from nccl_exporter.config import daemon_parser, settings_from
from nccl_exporter.events.base import CollectorHealth, Dropped, Instant
from nccl_exporter.sources.base import HEARTBEAT_SECONDS, Heartbeat, poll
from nccl_exporter.state.health import SILENCE, Health

UP, DOWN = CollectorHealth("disk", True), CollectorHealth("disk", False, "gone")


@pytest.mark.parametrize("name", COLLECTORS)
def test_a_row_builds_its_own_source_and_no_other(name):
    flags = [f"--{'' if other == name else 'no-'}collector.{other}" for other in COLLECTORS]
    sources = build_sources(settings_from(daemon_parser().parse_args(flags)))
    assert [source.name for source in sources.values()] == [name]


def test_a_change_goes_at_once_a_repeat_when_due_and_other_events_always():
    sent, clock, other = [], SimpleNamespace(now=0.0), Dropped("disk", "bad")
    heartbeat = Heartbeat(sent.append, lambda: clock.now)
    for event in (UP, UP, other, other, DOWN, DOWN):
        heartbeat(event)
    assert sent == [UP, other, other, DOWN]
    clock.now += HEARTBEAT_SECONDS
    heartbeat(DOWN), heartbeat(DOWN)
    assert sent[4:] == [DOWN]


def test_no_pause_is_long_enough_to_look_like_silence():
    pauses = []
    poll(lambda emit: 3600, None, SimpleNamespace(wait=lambda seconds: pauses.append(seconds) or len(pauses) == 2))
    assert len(pauses) == 2
    assert max(pauses) + HEARTBEAT_SECONDS < SILENCE


def test_a_stuck_pass_is_marked_down_and_comes_back():
    health, clock, stop = Health(["disk"], 0), SimpleNamespace(now=0.0), threading.Event()
    threads, seen = threading.active_count(), []

    def one_pass(emit):
        emit(UP)
        clock.now += SILENCE + 1  # inside a call that does not return
        seen.append(health.collector("disk", clock.now))
        assert threading.active_count() <= threads, "something could beat for it"
        emit(DOWN), emit(UP)
        stop.set()
        return 1

    poll(one_pass, lambda event: health.report(event, Instant(clock.now, clock.now)), stop)
    assert [(view.up, view.detail) for view in seen] == [(False, "it has stopped answering")]
    assert health.collector("disk", clock.now).up
