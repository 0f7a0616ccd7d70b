"""Warnings from the responder's metrics. Where there is no responder, none of them has anything to read."""

from rules.model import Alert, Entry
from rules.settings import REPEAT_OFFENDER_JOBS
from rules.templates import NODE_DASHBOARD

RULES: list[Entry] = [
    Alert(
        "NcclNodeRepeatOffender",
        f"max by (cluster, node) (nccl_responder_node_suspected_jobs) >= {REPEAT_OFFENDER_JOBS}",
        keep_firing_for="10m",
        severity="warning",
        summary="{{ $labels.node }} was the suspect in {{ $value }} different jobs within a week",
        description="""
        {{- range printf
          "topk(1, nccl_responder_gpu_suspected_jobs{cluster=%q,node=%q} > 1)" $labels.cluster $labels.node | query -}}
          {{ .Labels.uuid }} was named in {{ .Value }} of them.
        {{ end -}}
        Test the node before it gets another large job.
        {{- with query `nccl_setting:responder_url{url!=""}` }}
        Its incidents: {{ reReplaceAll "/+$" "" (first .).Labels.url }}/?against={{ urlquery $labels.node }}{{ end }}
        """,
        dashboard=NODE_DASHBOARD,
    ),
    Alert(
        "NcclResponderBudgetSpent",
        "group by (cluster, scheduler_job) (nccl_responder_budget_spent == 1)",
        severity="warning",
        summary='The responder has stopped acting on {{ or $labels.scheduler_job "this cluster" }}',
        description="Its budget for the hour is spent, so the next hang will hold its GPUs until a person steps in.",
        dashboard=None,
    ),
    Alert(
        "NcclResponderFailing",
        """
        group by (cluster, problem) (
          label_replace(
            up == 0 and on (cluster, job, instance) last_over_time(nccl_responder_build_info[1h])
            or up{job=~".*nccl.responder.*"} == 0,
            "problem", "down", "", ""
          )
          or label_replace(nccl_responder_storage_failing == 1, "problem", "storage", "", "")
          or label_replace(
            increase(nccl_responder_webhooks_total{result=~"retry|unknown_job"}[4m]) > 0, "problem", "sight", "", ""
          )
          or label_replace(
            increase(nccl_responder_webhooks_total{result="unauthorized"}[4m]) > 0, "problem", "token", "", ""
          )
          or label_replace(
            increase(nccl_responder_actions_total{result="failed"}[30m]) > 0
            or increase(nccl_responder_errors_total[30m]) > 0,
            "problem", "action", "", ""
          )
        )
        """,
        for_="5m",
        severity="warning",
        summary="""
        The responder {{ if eq $labels.problem "down" }}is down
        {{- else if eq $labels.problem "storage" }}cannot write to its database
        {{- else if eq $labels.problem "sight" }}cannot record the pages that it is sent
        {{- else if eq $labels.problem "token" }}is sent pages without its token
        {{- else }}could not act{{ end }}
        """,
        description="Pages still come, but incidents may go unrecorded and hung jobs untouched. Its log says why.",
        dashboard=None,
    ),
]
