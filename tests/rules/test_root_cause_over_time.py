"""Which failures are evidence for the timeout page, as jobs progress, restart and lose nodes. A sample is 10 s."""

import json
import re
import subprocess

import pytest

from lab.prometheus import rule_files
from lab.toolchain import require
from rules.templates import runbook_panel

JOB = 'training_job="llama"'


def on(node, name, values, labels=""):
    return {"series": f'{name}{{{JOB},instance="{node}",node="{node}",{labels}}}', "values": values}


def fault(node, cause, at, *ranks, until=90):
    def lasting(value):
        return f"_x{at // 10} {value}x{until - at // 10} stale"

    return [
        on(node, "nccl_job_paging_enabled", f"1x{until} stale"),
        on(node, "nccl_last_failure_timestamp_seconds", lasting(at), f'cause="{cause}"'),
        *(on(node, "nccl_failure_suspect_info", lasting(1), f'cause="{cause}",rank="{rank}"') for rank in ranks),
    ]


def started(node, values):
    return on(node, "nccl_job_start_timestamp_seconds", values)


def progressed(values):
    return on("b", "nccl_job_last_progress_timestamp_seconds", values)


OOM = fault("a", "cuda_oom", 100, 1)
SECOND_OOM = fault("c", "cuda_oom", 100, 17)
EXCEPTION = fault("a", "application_error", 100, 1)
TIMEOUT = [*fault("b", "collective_timeout", 700), on("b", "nccl_last_timeout_timestamp_seconds", "_x70 700x20")]
STUCK = [
    on("b", "nccl_halted_info", "1x90", 'rank="10",state="stuck",basis="probe",fault="job"'),
    on("b", "nccl_awaited_peer", "1x90", 'rank="10"'),
]
# What the nodes export beside the timeout, and the cause and ranks on the page.
CASES = {
    "the fault stopped the job": ([*OOM, started("b", "0x90"), progressed("0+10x11 110x79")], "cuda_oom", "1"),
    "the job ran on": ([*OOM, progressed("0+10x20 200x70")], "collective_timeout", ""),
    "its steps went on": ([*OOM, on("b", "nccl_training_step", "0+1x20 20x70")], "collective_timeout", ""),
    "its steps stopped": ([*OOM, on("b", "nccl_training_step", "0+1x11 11x79")], "cuda_oom", "1"),
    "an earlier attempt": ([*OOM, started("b", "0x11 120x79")], "collective_timeout", ""),
    "restarted at once": ([*OOM, started("b", "0x69 701x20"), progressed("90x70 710+10x19")], "cuda_oom", "1"),
    "an earlier attempt, restarted at once": ([*OOM, started("b", "0x11 120x57 701x20")], "collective_timeout", ""),
    "only the failed node restarted": ([*OOM, started("a", "0x11 120x79"), started("b", "0x90")], "cuda_oom", "1"),
    "the failed node is gone": (fault("a", "gpu_fault", 100, 1, until=20), "gpu_fault", "1"),
    "its node took it back": (
        [*fault("a", "cuda_oom", 100, 1, until=20)[1:], on("a", "nccl_job_paging_enabled", "1x90")],
        "collective_timeout",
        "",
    ),
    "a consequence names a rank": ([*OOM, *fault("c", "application_error", 200, 17)], "cuda_oom", "1"),
    "only a consequence does": ([*fault("a", "gpu_fault", 100), *fault("c", "cuda_error", 200, 17)], "gpu_fault", ""),
    "two nodes disagree": ([*EXCEPTION, *fault("c", "application_error", 100, 17)], "application_error", ""),
    "two nodes agree": ([*EXCEPTION, *fault("c", "application_error", 100, 1)], "application_error", "1"),
    "an earlier node names nobody": ([*EXCEPTION, *fault("c", "application_error", 50)], "application_error", ""),
    "a later node names nobody": ([*EXCEPTION, *fault("c", "application_error", 200)], "application_error", "1"),
    "two of many ran out": ([*OOM, *SECOND_OOM, on("b", "nccl_world_size", "24x90")], "cuda_oom", "1, 17"),
    "most ran out": ([*OOM, *SECOND_OOM, on("b", "nccl_world_size", "3x90")], "cuda_oom", ""),
    "a rank is still waited for": (STUCK, "collective_timeout", "10"),
    "a fault came before that": ([*STUCK, *OOM], "cuda_oom", "1"),
    "a cause that the rules do not know": (fault("a", "new_cause", 100, 1), "new_cause", "1"),
}


def page(job, cause, ranks, at):
    lines = [f"Cause in the logs: {cause}.", ranks and f"Suspect ranks: {ranks}."]
    lines.append("A rank that logs a timeout was waiting, and is rarely the cause.")
    annotations = {
        "summary": f"A collective timed out in job {job}",
        "description": "\n".join(filter(None, lines)),
        "runbook_url": f"http://localhost:3000/d/nccl-runbooks?viewPanel={runbook_panel('NcclWatchdogTimeout')}",
        "dashboard_url": f"http://localhost:3000/d/nccl-job?var-training_namespace=&var-training_job={job}"
        f"&from={(at - 3600) * 1000}&to={at * 1000}",
    }
    return {"exp_labels": {"training_job": job, "severity": "critical"}, "exp_annotations": annotations}


def as_promtool_test():
    """Each case is a job of its own, named after it. One run for all is many times quicker than one for each."""
    jobs = {re.sub(r"\W+", "-", name): case for name, case in CASES.items()}
    series = [
        each | {"series": each["series"].replace(JOB, f'training_job="{job}"')}
        for job, (own, _, _) in jobs.items()
        for each in (*own, *TIMEOUT)
    ]
    checks = [
        {
            "alertname": "NcclWatchdogTimeout",
            "eval_time": f"{at}s",
            "exp_alerts": [page(job, cause, ranks, at) for job, (_, cause, ranks) in jobs.items()],
        }
        for at in (700, 900)
    ]
    return {"interval": "10s", "input_series": series, "alert_rule_test": checks}


@pytest.mark.parametrize("promtool", ["promtool", "promtool-2.42"])
def test_the_page_gives_the_root_cause_as_it_opens_and_later(tmp_path, promtool):
    suite = {
        "rule_files": [str(path) for path in rule_files() if path.name.startswith(("settings", "stalls"))],
        "evaluation_interval": "10s",
        "group_eval_order": ["nccl-settings", "nccl-stalls"],
        "tests": [as_promtool_test()],
    }
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    done = subprocess.run(
        [require(promtool), "test", "rules", tmp_path / "suite.yml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
