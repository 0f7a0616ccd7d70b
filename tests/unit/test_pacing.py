import pytest

from nccl_exporter.daemon.pacing import Pacing


def calm(now):
    return True


@pytest.fixture
def pacing():
    """Judged at the tick of second 100."""
    pacing = Pacing()
    assert pacing.is_due(100.04, lambda now: False)
    pacing.note_judged(100.04, cpu_seconds=0)
    return pacing


def test_ticks_come_just_after_the_looks_at_ranks(pacing):
    assert pacing.pause(100.5) == pytest.approx(0.53)
    assert not pacing.is_due(100.9, lambda now: False)
    assert pacing.is_due(101.04, lambda now: False)


def test_news_is_judged_at_once_but_a_flood_of_it_gets_a_small_share(pacing):
    pacing.note_news()
    assert pacing.is_due(100.2, calm)
    pacing.note_judged(100.2, cpu_seconds=0.005)
    pacing.note_news()
    assert (pacing.is_due(100.3, calm), pacing.pause(100.3)) == (False, pytest.approx(0.4))
    assert pacing.is_due(100.71, calm)


def test_a_reader_gets_what_was_put_off_and_otherwise_does_not_wait(pacing):
    assert not pacing.ask(100.5)
    assert not pacing.is_due(101.04, calm)
    assert pacing.ask(101.5)
    assert not pacing.ask(101.6), "a loop that is stuck would hold up every reader"
    assert pacing.is_due(101.6, calm)


def test_a_step_is_judged_for_a_reader_and_not_for_itself(pacing):
    pacing.note_figures()
    assert not pacing.is_due(100.5, calm)
    assert pacing.ask(100.5)


def test_no_reader_waits_for_a_judgement_that_is_under_way(pacing):
    assert pacing.is_due(101.04, lambda now: False)
    assert not pacing.ask(101.05)
