import shutil

import pytest

from tests.cluster.cluster import start_cluster
from tests.cluster.images import build_images, check_machine, fetch_kubernetes


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    check_machine()
    fetch_kubernetes()
    scratch = tmp_path_factory.mktemp("images")
    yield build_images(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


@pytest.fixture(scope="module")
def cluster(images, tmp_path_factory):
    """For one module: while it runs, the tests' thread is inside its network and can reach nothing else."""
    state = tmp_path_factory.mktemp("cluster")
    with start_cluster(state, images) as started:
        yield started
    shutil.rmtree(state / "data", ignore_errors=True)
