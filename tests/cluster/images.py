"""Builds what the cluster runs, with no registry: a Debian base, the pause image and the product's own image."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab.toolchain import TOOLS

ROOT = Path(__file__).resolve().parents[2]
CACHE = TOOLS / "cluster"
KUBERNETES, WHEELS = CACHE / "kubernetes", CACHE / "wheels"
BASE, PAUSE, EXPORTER = "localhost/base:test", "localhost/pause:test", "localhost/nccl-exporter:test"
RELEASED, RELEASED_COMMIT = "localhost/nccl-exporter:released", "8d4b085"
DEBIAN_PACKAGES = "buildah runc debootstrap containerd containernetworking-plugins iproute2 openssl"


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def check_machine():
    if os.geteuid() != 0:
        pytest.fail("the cluster tests need root")
    if sys.version_info[:2] != (3, 11):
        pytest.fail("the job's pods run this environment's torch under Debian 12's Python, so it must be Python 3.11")
    if not (all(map(shutil.which, ["buildah", "runc", "debootstrap", "ctr", "ip"])) and Path("/usr/lib/cni").is_dir()):
        pytest.fail(f"first: apt-get install --no-install-recommends {DEBIAN_PACKAGES}")


def fetch_kubernetes():
    if not (KUBERNETES / "bin/kubelet").exists():
        if not shutil.which("micromamba"):
            pytest.fail("the cluster tests take Kubernetes from conda-forge: install micromamba")
        packages = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
        run("micromamba", "create", "-y", "-p", KUBERNETES, "-c", "conda-forge", "etcd", *packages)


def debian_root():
    root, partial = CACHE / "rootfs", CACHE / "rootfs.partial"
    if not root.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        sources = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        mirror = re.findall(r"^\S+/debian/?$", sources, re.MULTILINE)[:1]
        run("debootstrap", "--variant=minbase", "--include=python3,python3-venv", "bookworm", partial, *mirror)
        partial.rename(root)
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    return root


def released_checkout(folder):
    folder.mkdir()
    run("git", "archive", f"--output={folder}.tar", RELEASED_COMMIT, cwd=ROOT)
    run("tar", "-xf", f"{folder}.tar", "-C", folder)
    return folder


def wheels(checkout=ROOT):
    """The product's dependencies and its build backend, so that an install needs no network."""
    run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", WHEELS, "hatchling", checkout)
    return WHEELS


def buildah_in(scratch):
    return ["buildah", "--root", scratch / "storage", "--runroot", scratch / "run", "--storage-driver", "overlay"]


def offline_build(checkout=ROOT):
    """The arguments with which buildah builds deploy/Dockerfile from the local base and wheels."""
    arguments = (f"--build-arg={each}" for each in (f"BASE={BASE}", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"))
    return ["bud", "--isolation=chroot", "--pull-never", "--volume", f"{wheels(checkout)}:/wheels:ro", *arguments]


def build_images(scratch):
    """Return the archives. The base is among them: the job's pods run in it, untouched by the product."""

    def buildah(*arguments):
        return run(*buildah_in(scratch), *arguments).strip()

    base = buildah("from", "scratch")
    buildah("add", base, debian_root(), "/")
    buildah("config", "--env", "PATH=/usr/sbin:/usr/bin", base)
    buildah("commit", "--rm", base, BASE)
    pause = buildah("from", "--pull-never", BASE)
    buildah("config", "--entrypoint", '["sleep", "infinity"]', pause)
    buildah("commit", "--rm", pause, PAUSE)
    for image, checkout in ((EXPORTER, ROOT), (RELEASED, released_checkout(scratch / "released"))):
        buildah(*offline_build(checkout), "--file", checkout / "deploy/Dockerfile", "--tag", image, checkout)
    archives = {image: scratch / f"{re.sub('[/:]', '-', image)}.tar" for image in (BASE, PAUSE, EXPORTER, RELEASED)}
    for image, archive in archives.items():
        buildah("push", image, f"docker-archive:{archive}:{image}")
    return list(archives.values())
