"""Finds a Prometheus for the demo, or puts one into `.tools/`. It needs no root."""

import hashlib
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from lab import toolchain

OLDEST = (2, 42)
RELEASE = "3.5.0"
RELEASES = "https://github.com/prometheus/prometheus/releases/download"
# For each machine: Prometheus's name for it, and the SHA-256 of the release's archive.
ARCHIVES = {
    "x86_64": ("amd64", "e811827af26d822afb09a4f28314f61b618b12cff5369835a67f674d8b46f39a"),
    "aarch64": ("arm64", "173389cc42bf09c4e6e54cb53fa07a5a835d7c261e14775d2183181d6e385d1c"),
}


def find_or_fetch() -> Path:
    """Raises OSError if there is none to be had."""
    unpacked, downloaded = toolchain.TOOLS / "bin/prometheus", toolchain.TOOLS / f"prometheus-{RELEASE}"
    for program in filter(None, (shutil.which("prometheus"), unpacked, downloaded)):
        if _loads_the_rules(program):
            return Path(program)
    # Debian's mirror comes first, since a machine that reaches little else still reaches that.
    if toolchain.KEYRING.exists():
        toolchain.fetch(["prometheus"])
        if _loads_the_rules(unpacked):
            return unpacked
    _download(downloaded)
    return downloaded


def _loads_the_rules(program: str | Path) -> bool:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return False
    version = re.search(r"version (\d+)\.(\d+)", done.stdout + done.stderr)
    return version is not None and (int(version[1]), int(version[2])) >= OLDEST


def _download(program: Path) -> None:
    if platform.machine() not in ARCHIVES:
        raise OSError(f"no download is known for {platform.machine()}")
    architecture, checksum = ARCHIVES[platform.machine()]
    name = f"prometheus-{RELEASE}.linux-{architecture}"
    url = f"{RELEASES}/v{RELEASE}/{name}.tar.gz"
    print(f"Downloading {url} into {program.parent}")
    program.parent.mkdir(exist_ok=True)
    draft = program.with_name(f".{program.name}")
    with tempfile.TemporaryFile() as archive:
        with urllib.request.urlopen(url, timeout=20) as response:
            shutil.copyfileobj(response, archive)
        archive.seek(0)
        if hashlib.file_digest(archive, "sha256").hexdigest() != checksum:
            raise OSError(f"{url} has the wrong checksum")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as files, draft.open("wb") as file:
            shutil.copyfileobj(files.extractfile(f"{name}/prometheus"), file)
    draft.chmod(0o755)
    draft.rename(program)
