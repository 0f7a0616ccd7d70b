"""Asks the controller about one job. Given several ids, squeue would fetch the whole queue."""

import os
import subprocess
from typing import NamedTuple

from nccl_exporter.text import printable

_TIMEOUT_SECONDS = 10
_NOT_SET = ("", "N/A", "None", "(null)", "0")
_OPTION_VARIABLES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_FIELDS = ("JobID", "HetJobID", "State", "PreemptTime", "NumNodes", "UserName", "Partition")
_NOT_ENDING = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING")


class SqueueError(Exception):
    pass


class JobRecord(NamedTuple):
    job_id: str
    account: str
    nodes: int
    terminating: bool
    user: str
    partition: str


def ask(squeue: str, cgroup_id: str) -> JobRecord:
    # Only a Slurm that names cgroups by SLUID knows that field. The account is free text, so it comes last.
    fields = ("JobID" if cgroup_id.isdigit() else "SLUID", *_FIELDS)
    columns = "".join(f"{field}:0|," for field in fields) + "Account:0"
    flags = "--noheader", "--local", "--states=all", f"--jobs={cgroup_id}", f"--Format={columns}"
    return parse(run_slurm(squeue, *flags), cgroup_id)


def run_slurm(*command: str) -> str:
    name = os.path.basename(command[0])
    # Each of these variables would filter or reshape the answer.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_OPTION_VARIABLES)}
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise SqueueError(f"{name} gave no answer in {_TIMEOUT_SECONDS} s: is slurmctld up?") from error
    except OSError as error:
        raise SqueueError(f"cannot run {name} ({error.strerror}): put Slurm's bin folder on the PATH") from error
    if result.returncode != 0:
        raise SqueueError(f"{name} failed: {printable(result.stderr.strip())}")
    return result.stdout


def slurm_table(*command: str, columns: tuple[str, ...]) -> list[list[str]]:
    """Of squeue or sinfo. No column may be free text."""
    output = run_slurm(*command, "--noheader", "--Format=" + ",".join(f"{column}:0|" for column in columns))
    rows = ([cell.strip() for cell in line.split("|")[:-1]] for line in output.splitlines())
    return [row for row in rows if len(row) == len(columns)]


def parse(output: str, cgroup_id: str) -> JobRecord:
    """The number of an array or of a heterogeneous job brings its siblings' rows too."""
    for line in output.split("\n"):
        row = [cell.strip() for cell in line.split("|", 8)]
        if len(row) == 9 and row[0] == cgroup_id:
            _, job_id, leader_id, state, preempt_time, nodes, user, partition, account = row
            return JobRecord(
                # The components of a heterogeneous job have numbers of their own, but form one world.
                job_id=job_id if leader_id in _NOT_SET else leader_id,
                account="" if account == "(null)" else printable(account),
                nodes=int(nodes) if nodes.isdecimal() else 1,
                # A preempted job stays RUNNING through its grace time.
                terminating=state not in _NOT_ENDING or preempt_time not in _NOT_SET,
                user=printable(user),
                partition=printable(partition),
            )
    raise SqueueError("squeue does not list a job that runs here: with PrivateData=jobs, run the exporter as root")
