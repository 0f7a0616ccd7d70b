"""The drills run on gloo and on the stand-in under `make test`, and on real GPUs under `make test-gpu`."""

import pytest

from lab.platforms import PLATFORMS


def pytest_generate_tests(metafunc):
    if "platform" in metafunc.fixturenames:
        names = getattr(metafunc.module, "ON", PLATFORMS)
        choices = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in names]
        metafunc.parametrize("platform", choices, indirect=True, scope="module")


@pytest.fixture(scope="module")
def platform(request):
    """A class of lab.platforms. A module's `ON` names those that it is for."""
    if reason := PLATFORMS[request.param].why_unavailable():
        pytest.skip(reason)
    return PLATFORMS[request.param]
