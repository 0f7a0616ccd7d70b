"""How the demo comes by a Prometheus on a machine that is not Debian."""

import functools
import hashlib
import platform
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from demo import prometheus
from lab import toolchain


def write_program(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho prometheus, version {version}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A release, on a server of the test's own."""
    name = f"prometheus-{prometheus.RELEASE}.linux-test"
    path = tmp_path / f"served/v{prometheus.RELEASE}/{name}.tar.gz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as files:
        files.add(write_program(tmp_path / "released", prometheus.RELEASE), f"{name}/prometheus")
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(prometheus, "ARCHIVES", {platform.machine(): ("test", checksum)})
    monkeypatch.setattr(toolchain, "TOOLS", tmp_path / "tools")
    monkeypatch.setattr(toolchain, "KEYRING", tmp_path / "no-keyring")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "*")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(prometheus, "RELEASES", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield path
        server.shutdown()


@pytest.mark.parametrize(("version", "is_taken"), [("2.31.2", False), ("2.42.0", True), ("3.1.0", True)])
def test_one_on_the_path_is_taken_if_it_can_load_the_rules(archive, tmp_path, version, is_taken):
    installed = write_program(tmp_path / "bin/prometheus", version)
    assert (prometheus.find_or_fetch() == installed) == is_taken


def test_it_is_downloaded_once(archive):
    program = prometheus.find_or_fetch()
    assert prometheus.RELEASE in program.read_text()
    archive.unlink()
    assert prometheus.find_or_fetch() == program


def test_a_download_with_the_wrong_checksum_is_not_kept(archive):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(OSError, match="wrong checksum"):
        prometheus.find_or_fetch()
    assert list(toolchain.TOOLS.iterdir()) == []
