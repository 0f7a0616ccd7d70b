"""`run --daemon`: a daemon of the user's own beside a job. Whatever goes wrong with it, the job still runs."""

import ctypes
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from nccl_exporter.commands import daemon_keeper
from nccl_exporter.commands.probe import warn_job
from nccl_exporter.config import DEFAULT_ADDRESS, daemon_parser
from nccl_exporter.identity import environment
from nccl_exporter.identity.job_ports import job_ports
from nccl_exporter.outputs.tls import load_web_config

_PR_GET_CHILD_SUBREAPER = 37
_LAUNCHERS_OF_NODES = ("srun", "mpirun", "mpiexec")


def start_beside(command: Sequence[str]) -> None:
    """This process is about to become the command."""
    if environment.local_rank(os.environ):
        return  # The node's first task starts it.
    if (launcher := os.path.basename(command[0])) in _LAUNCHERS_OF_NODES:
        warn_job(f"only this node gets a daemon; for one on each, write `{launcher} nccl-exporter run --daemon -- ...`")
    if _adopts_orphans():
        # A job that waits for all its children would wait for the daemon, and the daemon for the job.
        warn_job(
            "the job runs with no daemon, which would become its child; start it from a shell that stays, or an init"
        )
        return
    try:
        # The daemon will have nowhere to complain, so what it would refuse is checked here.
        settings = daemon_parser().parse_args([])
        load_web_config(settings.web_config or "")
        host, port = _free_address(settings.address)
        flags = f"--web.listen-address={host}:{port}", "--processes.own-user", f"--exit-with={os.getpid()}"
        daemon = json.dumps([sys.executable, "-P", "-m", "nccl_exporter", "serve", *flags])
        keeper = sys.executable, "-I", "-S", daemon_keeper.__file__
        subprocess.run(keeper, input=daemon, text=True, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
    except Exception as error:
        warn_job(f"the job runs with no daemon on this node: {error}")


def _free_address(configured: tuple[str, int]) -> tuple[str, int]:
    host, port = configured
    slurm_id = os.environ.get("SLURM_JOB_ID")
    ports = job_ports(slurm_id) if slurm_id and port == DEFAULT_ADDRESS[1] else [port]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        if str(port) != os.environ.get("MASTER_PORT"):
            with suppress(OSError), socket.create_server((host, port), family=family):
                return host, port
    raise OSError(f"cannot listen on port {' or '.join(map(str, ports))}")


def _adopts_orphans() -> bool:
    is_subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper.value)
