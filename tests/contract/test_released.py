"""Whatever a release offered stays. The modules beside this one observe what is offered now."""

from pathlib import Path

import pytest

from tests.contract import command_line, deployed_files, live_jobs, running_daemon

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()
RELEASED = [line for line in LINES if line and not line.startswith("#")]
OBSERVERS = (
    command_line.commands,
    command_line.variables_and_keys,
    command_line.analyses,
    running_daemon.logs_and_gpus,
    running_daemon.probed_jobs,
    live_jobs.stories,
    live_jobs.annotations,
    deployed_files.alerts_and_settings,
    deployed_files.evaluated_rules,
    deployed_files.dashboards,
    deployed_files.chart_values,
)


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    return {item for observe in OBSERVERS for item in observe(tmp_path_factory.mktemp(observe.__name__))}


@pytest.mark.parametrize("kind", sorted({item.split()[0] for item in RELEASED}))
def test_nothing_that_was_released_has_gone(offered, kind):
    gone = [item for item in RELEASED if item.split()[0] == kind and item not in offered]
    assert not gone, "\n".join(["no longer offered:", *gone])
