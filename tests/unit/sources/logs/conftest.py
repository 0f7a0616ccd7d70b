import pytest

from tests.support.logs import Tailer, open_under


@pytest.fixture
def tail(tmp_path):
    """Starts tailers that have had their first look, and checks in the end that they leak no descriptor."""
    tailers = []

    def start(*patterns, **options):
        tailers.append(Tailer(*patterns, **options))
        tailers[-1].tick()
        return tailers[-1]

    yield start
    for tailer in tailers:
        tailer.close()
    assert open_under(tmp_path) == []
