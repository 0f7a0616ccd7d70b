"""Keeps a requeued job from emptying the log of the run that hung."""

import re

from nccl_exporter.sources.slurm.squeue import run_slurm

_SUFFIX = re.compile(r"\.restart\d+$")


def move_next_logs(job: str, open_mode: str) -> str:
    """Of a job that waits to start again. Gives a remark, if anything was moved."""
    if open_mode == "a" or (not open_mode and _appends_by_default()):
        return ""
    restarts, output, errors = (_field(job, name) for name in ("RestartCnt", "StdOut", "StdErr"))
    # Unless it has a file of its own, standard error follows the output.
    paths = {"StdOut": output} | ({"StdErr": errors} if errors != output else {})
    moved = {
        name: f"{_SUFFIX.sub('', path)}.restart{restarts}"
        for name, path in paths.items()
        if path not in ("", "(null)", "N/A") and not path.startswith("/dev/")
    }
    for name, path in moved.items():
        run_slurm("scontrol", "update", f"JobId={job}", f"{name}={path}")
    return f"Its next run writes to {' and '.join(moved.values())}, so that this run's log is kept" if moved else ""


def _appends_by_default() -> bool:
    return re.search(r"^JobFileAppend\s*=\s*(1|yes)", run_slurm("scontrol", "show", "config"), re.M | re.I) is not None


def _field(job: str, name: str) -> str:
    """A path is free text, so it is asked for alone. A heterogeneous job's leader comes first."""
    return (
        run_slurm("squeue", "--noheader", "--local", f"--jobs={job}", f"--Format={name}:0").partition("\n")[0].strip()
    )
