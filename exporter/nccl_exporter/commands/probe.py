"""`nccl-exporter run` and `install-probe`: two ways to put the probe on a job's PYTHONPATH."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import nccl_probe
from nccl_exporter.atomic_write import write_atomically
from nccl_exporter.config import UsageError
from nccl_exporter.identity.environment import bad_settings
from nccl_exporter.text import printable
from nccl_probe.probe_parts import settings

PROBE = Path(nccl_probe.__file__).with_name("sitecustomize.py")


def run_with_probe(command: Sequence[str], *, timing: bool = False) -> int:
    """Becomes the command, so its signals, output and exit status are its own. Returns only if it cannot."""
    folder, path = str(PROBE.parent), os.environ.get("PYTHONPATH")
    env = dict(os.environ, **(_timing_variables() if timing else {}))
    if folder not in (path or "").split(os.pathsep):
        env["PYTHONPATH"] = folder + os.pathsep + path if path else folder
    for problem in bad_settings(env):
        warn_job(problem)
    # Python ignores these at start-up, and a command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        print(f"nccl-exporter: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def warn_job(text: str) -> None:
    """A full or closed standard error must not keep the job from starting."""
    with suppress(OSError):
        os.write(2, f"nccl-exporter: {printable(text, 400)}\n".encode())


def _timing_variables() -> dict[str, str]:
    """The probe checks again in each rank, since a launch script often sets CUDA_DEVICE_MAX_CONNECTIONS."""
    if settings.torch_flag(settings.TIMING):
        return {}
    if settings.timing_costs_overlap():
        warn_job(settings.OVERLAP_NOTE)
        return {settings.TIMING_REQUEST: "1"}
    return {settings.TIMING: "1", settings.TIMING_REQUEST: settings.BY_RUN}


def install_probe(folder: str) -> Path:
    """By rename, so that a job which starts meanwhile never reads half a file."""
    target = Path(folder, PROBE.name)
    source = PROBE.read_bytes()
    mask = os.umask(0o022)
    try:
        if target.exists() and not target.read_bytes().startswith(b'"""The nccl-exporter probe'):
            raise UsageError(f"{target} exists and is not the probe: choose a folder of its own")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, source)
    except OSError as error:
        raise UsageError(f"cannot write the probe to {folder}: {error.strerror}") from None
    finally:
        os.umask(mask)
    return target
