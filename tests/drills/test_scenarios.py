"""No innocent is named and no healthy job stalls. `make bench-scenarios` watches each until the job ends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import scenarios

ON = ("stand-in", "gpu")


@pytest.fixture(scope="module")
def runs(platform, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    with ThreadPoolExecutor(min(platform.side_by_side, 4)) as pool:
        return {
            name: pool.submit(scenarios.run, scenario, platform, folder / name, seconds=20, forks=True)
            for name, scenario in scenarios.SCENARIOS.items()
            if scenario.runs_on(platform)
        }


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_the_verdict_agrees_with_the_truth(runs, name):
    if name not in runs:
        pytest.skip("only the stand-in can cause this fault")
    result = runs[name].result()
    assert result.meets(scenarios.SCENARIOS[name]), result
