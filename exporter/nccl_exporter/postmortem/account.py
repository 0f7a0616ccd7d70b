"""Asks `judge` about a job's logs and dumps, and keeps what they hold, so that the answer can be traced to a line."""

from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence, Verdict, judge
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.postmortem.log_evidence import Logs
from nccl_exporter.state.job_log import JobLog


class Account(NamedTuple):
    logs: Logs
    dumps: Dumps
    verdict: Verdict


def account_of_log(log: JobLog, *, whole_job: bool, last_run: bool = False, dumps: Dumps | None = None) -> Account:
    """Without `whole_job`, no rank is blamed for its silence. With `last_run`, a file's earlier runs are left out."""
    logs, dumps = Logs(Failure(log, whole_job=whole_job, last_run_only=last_run)), dumps or Dumps(())
    return Account(logs, dumps, judge(joint_evidence(logs, dumps)))


def joint_evidence(logs: Logs, dumps: Dumps) -> JobEvidence:
    logged = logs.evidence()
    if not dumps.waiting:  # They were not taken in this stall.
        return logged
    # A log only lets a group's size be estimated.
    estimates = {group: size for group, size in logged.group_sizes.items() if group not in dumps.listed_sizes}
    return JobEvidence.join(dumps.evidence(), replace(logged, group_sizes=estimates))
