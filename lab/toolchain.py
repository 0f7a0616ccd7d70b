"""The real programs that tests run against: taken from PATH, or unpacked into `.tools/`.

`python -m lab.toolchain` unpacks what is missing. It needs no root, leaves the system's
package state alone, and exits 0 where it cannot fetch: `require` decides what a missing program means.
"""

import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
OLD, NEW, CONDA = "bookworm", "sid", "conda"
BROWSER = "browser"  # from the old suite, with whichever of its libraries this machine lacks


class Program(NamedTuple):
    commands: tuple[str, ...]  # the names that it goes by on PATH; the last is the one in its package
    origin: str  # a Debian suite, or conda-forge
    package: str
    version: str = ""  # a pattern for the start of its version


_RECENT = r"0.(3[3-9]|[4-9]\d)."  # The tests use the webhook's `payload`.
PROGRAMS = {
    "prometheus": Program(("prometheus",), NEW, "prometheus", "3."),
    "promtool": Program(("promtool",), NEW, "promtool", "3."),
    "prometheus-2.42": Program(("prometheus",), OLD, "prometheus", "2.42."),
    "promtool-2.42": Program(("promtool",), OLD, "prometheus", "2.42."),
    "alertmanager": Program(("alertmanager", "prometheus-alertmanager"), NEW, "prometheus-alertmanager", _RECENT),
    "amtool": Program(("amtool",), NEW, "prometheus-alertmanager", _RECENT),
    "amtool-0.25": Program(("amtool",), OLD, "prometheus-alertmanager", "0.25."),
    "mtail": Program(("mtail",), NEW, "mtail"),
    "helm": Program(("helm",), CONDA, "kubernetes-helm"),
    "actionlint": Program(("actionlint",), CONDA, "actionlint"),
    "systemd-analyze": Program(("systemd-analyze",), OLD, "systemd"),
    "chromium": Program(("chromium",), BROWSER, "chromium"),
}


@functools.cache
def find_program(name):
    """The path of one of `PROGRAMS`, or of any other command on PATH. None if there is none."""
    program = PROGRAMS.get(name) or Program((name,), "", "")
    for command in program.commands:
        if (found := shutil.which(command)) and _has_version(found, program.version):
            return Path(found)
    unpacked = TOOLS / "bin" / name
    return unpacked if unpacked.exists() else None


def require(name):
    """For tests: a missing program is a skip for a user, and a failure in CI."""
    return find_program(name) or unavailable(f"{name} is not installed; `python -m lab.toolchain` fetches it")


def unavailable(reason):
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, check=True)
    return done.stdout + done.stderr


def _has_version(path, prefix):
    try:
        return not prefix or re.search(f"version {prefix}", _run(path, "--version")) is not None
    except (OSError, subprocess.SubprocessError):
        return False


def _debian_mirror():
    sources = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    if mirror := re.search(r"^\S+/debian/?$", sources, re.MULTILINE):
        return mirror[0]
    raise OSError("this machine's apt sources name no Debian mirror")


def _unpack_debian(suite, names):
    packages = {PROGRAMS[name].package for name in names}
    if "systemd" in packages:
        packages.add("libsystemd-shared")
    root, is_browser = TOOLS / suite, suite == BROWSER
    suite = OLD if is_browser else suite
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        work = Path(scratch)
        for folder in ("lists/partial", "cache/archives/partial", "parts"):
            (work / folder).mkdir(parents=True)
        (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_debian_mirror()} {suite} main\n")
        options = {
            "Dir::Etc::sourcelist": work / "sources.list",
            "Dir::Etc::sourceparts": work / "parts",
            "Dir::State::lists": work / "lists",
            "Dir::State::status": "/var/lib/dpkg/status" if is_browser else os.devnull,
            "Debug::NoLocking": "true",
            "Dir::Cache": work / "cache",
            "Acquire::Languages": "none",
            "Acquire::Retries": 2,
        }
        # The machine's own update hooks act on system state.
        (work / "apt.conf").write_text("#clear APT::Update;\n")
        apt = ["apt-get", "-c", work / "apt.conf", *(f"-o{key}={value}" for key, value in options.items())]
        _run(*apt, "update", "--error-on=any")
        if is_browser:
            _run(*apt, "install", "--download-only", "--yes", "--no-install-recommends", *packages, "fonts-dejavu-core")
        else:
            _run(*apt, "download", *sorted(packages), cwd=work)
        for archive in work.rglob("*.deb"):
            _run("dpkg-deb", "--extract", archive, root)
    for name in names:
        binary = root / ("usr/lib/chromium" if is_browser else "usr/bin") / PROGRAMS[name].commands[-1]
        _publish(name, binary, _relocate(name, binary, root))


def _relocate(name, binary, root):
    """Return the shell line that lets a program find its own files, which it expects under /usr."""
    if name == "systemd-analyze":
        return f"export LD_LIBRARY_PATH={_from_script(next(root.glob('usr/lib/*/systemd/libsystemd-shared*')).parent)}"
    if name == "chromium":
        folders = [root / "usr/lib/chromium", *root.glob("**/lib/*-linux-gnu"), *root.glob("usr/lib/*/pulseaudio")]
        libraries = ":".join(map(_from_script, folders))
        return f"export LD_LIBRARY_PATH={libraries} XDG_DATA_HOME={_from_script(root / 'usr/share')}"
    if name == "alertmanager":
        # Debian compiles in the folder of the default templates, so point it at a descriptor, at equal length.
        folder = "/usr/share/prometheus/alertmanager"
        descriptor = "/proc/self/fd/9".rjust(len(folder), "/")
        binary.write_bytes(binary.read_bytes().replace(folder.encode(), descriptor.encode()))
        return f"exec 9<{_from_script(root / folder[1:])}"
    return ""


def _from_script(path):
    return f'"$(dirname "$0")/../{path.relative_to(TOOLS)}"'


def _unpack_conda(names):
    root = TOOLS / CONDA
    packages = sorted({PROGRAMS[name].package for name in names})
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        environment = Path(scratch) / "environment"
        _run("micromamba", "create", "-y", "-r", scratch, "-p", environment, "-c", "conda-forge", *packages)
        root.mkdir(exist_ok=True)
        for name in names:
            _publish(name, Path(shutil.copy(environment / "bin" / PROGRAMS[name].commands[-1], root)))


def _publish(name, binary, setup=""):
    """Put a program in `.tools/bin`, but only once it has been seen to run here."""
    draft = TOOLS / "bin" / f".{name}"
    draft.write_text(f'#!/bin/sh\n{setup}\nexec {_from_script(binary)} "$@"\n')
    draft.chmod(0o755)
    _run(draft, "--version" if name in ("actionlint", "chromium") else "--help")
    if not _has_version(draft, PROGRAMS[name].version):
        raise OSError(f"the packaged {name} is not version {PROGRAMS[name].version}x")
    draft.rename(draft.with_name(name))


def fetch(wanted=tuple(PROGRAMS)):
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    with open(TOOLS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for origin in (NEW, OLD, BROWSER, CONDA):
            names = [name for name in wanted if PROGRAMS[name].origin == origin and not find_program(name)]
            if not names:
                continue
            print(f"Unpacking {', '.join(names)} into {TOOLS}", file=sys.stderr)
            try:
                _unpack_conda(names) if origin == CONDA else _unpack_debian(origin, names)
            except (OSError, subprocess.SubprocessError) as error:
                detail = str(getattr(error, "stderr", "") or error).strip().splitlines()[-1]
                print(f"Could not fetch them, so whatever needs them is left out: {detail}", file=sys.stderr)


if __name__ == "__main__":
    fetch()
