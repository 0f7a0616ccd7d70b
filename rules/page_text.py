"""What the pages say. These are Go templates, with `<job>` and `$job` as `templates.expand` defines them."""

import re
from inspect import cleandoc

from nccl_exporter.blame import Kind
from nccl_exporter.blame.excuses import FEED_SECONDS, LONGEST_USUAL_TIMEOUT
from nccl_exporter.outputs import words
from nccl_probe.probe_parts.waits import FED_OPS
from rules.failures import TIMEOUTS
from rules.labels import any_of
from rules.settings import TIMEOUT_RATIO

# What a suspect did, by its `state`. Any other state is that of a halted rank, and speaks for itself.
DEEDS = {kind.page_state: kind.row.deed for kind in Kind if kind.row.label and kind.row.deed}
# What is said where nobody can be named, by the `cause` of the dispute.
DISPUTES = {kind.row.label: kind.row.unnamed.capitalize() for kind in (Kind.MISMATCH, Kind.CYCLE)}

# What fills each <name> in the stall page.
_WORDS = {
    "deeds": "\n      ".join(f'{{{{- else if eq .Labels.state "{state}" }}}} {deed}' for state, deed in DEEDS.items()),
    "waiting_hosts": any_of(kind.page_state for kind in (Kind.LEFT_BEHIND, Kind.GPU_NOT_STARTED)),
    "host_waits": words.HOST_WAITS,
    "timing_is_off": words.TIMING_IS_OFF,
    "starts_are_hidden": words.STARTS_ARE_HIDDEN,
    "fed_ops": any_of(FED_OPS),
    "feed_minutes": f"{FEED_SECONDS / 60:.0f}",
    "usual_minutes": f"{LONGEST_USUAL_TIMEOUT / 60:.0f}",
    "ratio": str(TIMEOUT_RATIO),
    "no_watchdog": words.NO_WATCHDOG,
    **DISPUTES,
    **{f"fault_of_{fault}": sentence for fault, sentence in words.FAULTS.items()},
}


def _filled(template: str) -> str:
    return cleandoc(re.sub(r"<(\w+)>", lambda name: _WORDS[name[1]], template))


STALL_SUMMARY = """
    {{- $suspects := printf "nccl_rank:suspect:info{%s}" $job | query -}}
    Job <job> is stalled:
    {{- if eq (len $suspects) 1 }}{{ with first $suspects }} rank {{ .Labels.rank }} on {{ .Labels.node }}
      {{- if eq .Labels.state "exited" }} exited
      <deeds>
      {{- else }} is {{ .Labels.state }}{{ end }}{{ end }}
    {{- else if $suspects }} {{ len $suspects }} ranks hold it up
    {{- else }}{{ with printf "nccl_node:suspect:info{%s}" $job | query | sortByLabel "device" }}
      {{- with first . }} {{ .Labels.device }} on {{ .Labels.node }} {{ .Labels.what }}{{ end }}
      {{- else }} no rank can be named{{ end }}{{ end }}
    """.replace("<deeds>", _WORDS["deeds"])

SUSPECT_RANKS = """
    {{- /* Zero padding makes the text sort a numeric one. */ -}}
    {{- $padded := printf
      `label_replace(group by (rank) (nccl_rank:suspect:info{%s}), "order", "0000000$1", "rank", "(.*)")` $job -}}
    {{- range $i, $_ := printf `label_replace(%s, "order", "$1", "order", ".*(.{8})")` $padded
      | query | sortByLabel "order" }}
      {{- if lt $i 256 }}{{ if $i }},{{ end }}{{ .Labels.rank }}{{ end }}
    {{- end }}
    """

SUSPECT_NODES = """
    {{- range $i, $_ := printf "group by (node) (nccl_rank:suspect:info{%[1]s} or nccl_node:suspect:info{%[1]s})" $job
      | query | sortByLabel "node" }}
      {{- if lt $i 32 }}{{ if $i }},{{ end }}{{ .Labels.node }}{{ end }}
    {{- end }}
    """

_SUSPECTS = """
    {{- $suspects := printf "nccl_rank:suspect:info{%s}" $job | query | sortByLabel "rank" -}}
    {{- range $i, $_ := $suspects }}{{ if lt $i 4 -}}
      Rank {{ .Labels.rank }} on {{ .Labels.node }}
      {{- with printf "nccl_rank_info{%s,rank=%q,node=%q}" $job .Labels.rank .Labels.node | query }}{{ with first . }}
        {{- with .Labels.training_pod }}, pod {{ . }}{{ end }}
        {{- with .Labels.uuid }}, GPU {{ with printf "nccl_gpu_info{uuid=%q}" . | query }}
          {{- (first .).Labels.gpu }} {{ end }}({{ . }}){{ end }}
      {{- end }}{{ end }}:
      {{- if eq .Labels.state "exited" }} exited
      <deeds>
      {{- else }} {{ .Labels.state }}{{ end }}
      {{- if .Labels.frame }}{{ if match "^(<waiting_hosts>)$" .Labels.state }}<host_waits>{{ else }} at{{ end }}
        {{- "" }} {{ .Labels.frame }}{{ end }}.
      {{- if printf "nccl_rank:computing:info{%s,rank=%q,state=%q}" $job .Labels.rank .Labels.state | query }}
        {{- "" }} Its GPU is at work: an evaluation, or a kernel that hangs.{{ end }}
    {{ end }}{{ end }}
    {{- if gt (len $suspects) 4 }}There are {{ len $suspects }} suspects in all.
    {{ end }}
    """

_NO_SUSPECT = """
    {{- if not $suspects }}No rank can be named.
      {{- if printf "nccl_job:mixed_worlds:info{%s}" $job | query }} Several jobs share this name.{{ end }}
      {{- range printf "nccl_job:dispute:info{%s}" $job | query | sortByLabel "cause" }}
        {{- if eq .Labels.cause "cycle" }} <cycle>.
        {{- else }} <mismatch>.{{ end }}
      {{- end }}
      {{- with printf "nccl_job:ranks:sum{%s}" $job | query | sortByLabel "state" }} Ranks:
        {{- range $i, $_ := . }}{{ if $i }},{{ end }} {{ .Value }} {{ .Labels.state }}{{ end }}
        {{- range printf "nccl_job:unseen_ranks:sum{%s} > 0" $job | query }}, {{ .Value }} not seen{{ end }}.
      {{- end }}
    {{ end }}
    """

# Of several nodes that each see a cycle, the first is shown.
_CYCLE = """
    {{- $cycle := printf `group by (node, place, text) (nccl_cycle_info{%[1]s}
      and on () nccl_job:dispute:info{%[1]s,cause="cycle"} and on () nccl_job:deadlock:info{%[1]s}
      unless on (node) nccl_node:superseded:info{%[1]s})` $job | query }}
    {{- with $cycle | sortByLabel "node" }}{{ $node := (first .).Labels.node }}
      {{- range $cycle | sortByLabel "place" }}{{ if eq .Labels.node $node -}}
      On {{ $node }}, {{ .Labels.text }}.
    {{ end }}{{ end }}{{ end }}
    """

_SIDES = """
    {{- if not $cycle }}
    {{- range $n, $side := printf "sort_desc(topk(4, nccl_call:ranks:count{%s}))" $job | query }}
      {{- $ranks := printf "nccl_rank:disputed_call:group_size{%s,collective=%q,op=%q,shape=%q}"
        $job .Labels.collective .Labels.op .Labels.shape }}
      {{- $padded := printf `label_replace(%s, "order", "0000000$1", "rank", "(.*)")` $ranks -}}
      Collective {{ .Labels.collective }}
      {{- range printf "topk(1, nccl_waiting_call_group_info{%s,collective=%q})" $job .Labels.collective | query }}
        {{- "" }} ({{ .Labels.title }}){{ end }}: rank{{ if gt .Value 1.0 }}s{{ end }}
      {{- range $i, $_ := printf `label_replace(%s, "order", "$1", "order", ".*(.{8})")` $padded
        | query | sortByLabel "order" }}{{ if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.rank }}{{ end }}{{ end }}
      {{- if gt .Value 8.0 }} and more ({{ .Value }} in all){{ end }} called {{ .Labels.op }}
      {{- with .Labels.shape }} ({{ . }}){{ end }}
      {{- range printf `topk(1, count by (frame) (%s))` $ranks | query }}{{ with .Labels.frame }} at {{ . }}{{ end }}
      {{- end }}.
    {{ end }}{{ end }}
    """

_BREAKDOWNS = """
    {{- $breakdowns := printf "group by (node, device, what) (nccl_node:breakdown:info{%s})" $job
      | query | sortByLabel "device" | sortByLabel "node" }}
    {{- range $i, $_ := $breakdowns }}{{ if lt $i 4 -}}
      On {{ .Labels.node }}, {{ .Labels.device }} {{ .Labels.what }} as the stall began.
    {{ end }}{{ end }}
    {{- range printf "count(group by (node) (nccl_node:breakdown:info{%s})) > 1" $job | query -}}
      Hardware broke down on {{ .Value }} nodes, so none is named: look at what they share.
    {{ end }}
    """

_FAILED_LINKS = """
    {{- range printf
      "topk(4, max by (node, peer, adapter) (nccl_failed_link_timestamp_seconds{%s}) > time() - 3600)"
      $job | query | sortByLabel "peer" | sortByLabel "node" -}}
      Node {{ .Labels.node }} logged a failed transfer with {{ .Labels.peer }}
      {{- with .Labels.adapter }} on {{ . }}{{ end }}.
    {{ end }}
    """

_TIMING_HINT = """
    {{- if and (not $suspects) (not $breakdowns) (printf `<all_wait>
      and on () count(group by (node) (nccl_node:waiting_ranks:max{%[1]s})) > 1
      unless on () nccl_job:dispute:info{%[1]s}` $job | query) -}}
      Ranks may wait for each other across nodes. Only the command below can tell, so run it first.
    {{ end }}
    {{- if and (not $suspects) (not $breakdowns) (printf `<all_wait>
      and on () topk(1, nccl_rank_info{%[1]s,backend="nccl",basis="probe"})
      unless on () (nccl_job:dispute:info{%[1]s} or nccl_job:signs:sum{%[1]s,sign=~"started|start_unseen"}
        or nccl_rank:sign:info{%[1]s,sign="unstarted"})` $job | query) -}}
      <timing_is_off>
    {{ end }}
    {{- if and (not $suspects) (not $breakdowns) (printf `<all_wait>
      and on () nccl_job:signs:sum{%[1]s,sign="start_unseen"}
      unless on () nccl_job:dispute:info{%[1]s}` $job | query) -}}
      <starts_are_hidden>
    {{ end }}
    """.replace("<all_wait>", 'nccl_job:signs:sum{%[1]s,sign="waiting"} == on () nccl_job:world_size:max{%[1]s}')

_UNREACHABLE_NODES = """
    {{- with printf "nccl_node:unreachable_ranks:max{%s}" $job | query | sortByLabel "node" }}Unreachable:
      {{- range $i, $_ := . }}{{ if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.node }}{{ end }}{{ end }}
      {{- if gt (len .) 8 }} ({{ len . }} nodes in all){{ end }}.
    {{ end }}
    """

_GPU_ALERTS = """
    {{- range printf
      `topk(4, ALERTS{cluster=%q,alertname=~"NcclGpu.+",alertstate="firing"} and on (node) nccl_job_live_ranks{%s})`
      $labels.cluster $job | query | sortByLabel "node" -}}
      {{ .Labels.alertname }} is firing on {{ .Labels.node }}{{ with .Labels.gpu }}, GPU {{ . }}{{ end }}.
    {{ end }}
    """

_WAITERS = """
    {{- with printf "sum by (op) (nccl_job:waiting_ranks:sum{%s})" $job | query | sortByLabel "op" }}Waiting:
      {{- range $i, $_ := . }}{{ if $i }},{{ end }} {{ .Value }} in {{ if eq .Labels.op "unknown" -}}
        an unknown operation{{ else if eq .Labels.op "spinning" }}a GPU operation that is not recorded
        {{- else if eq .Labels.op "connecting" }}the rendezvous or the first collective
        {{- else }}{{ .Labels.op }}{{ end }}{{ end }}.
    {{ end }}
    """

_WATCHDOG = """
    {{- if not (printf `nccl_job:waiting_ranks:sum{%s,op!="spinning"}` $job | query) }}
      {{- if printf "nccl_job:waiting_ranks:sum{%s}" $job | query }}<no_watchdog>
    {{ end }}{{ else }}
    {{- range printf
      "round(nccl_job:stall_start_timestamp_seconds:min{%[1]s} + nccl_job:stall_timeout_seconds:min{%[1]s} - time())"
      $job | query }}
      {{- if gt .Value 0.0 }}The watchdog fires in {{ humanizeDuration .Value }}
      {{- else }}The watchdog is overdue{{ end }}
      {{- if not (printf "nccl_stall_timeout_seconds{%[1]s} or nccl_unsure_wait_timeout_seconds{%[1]s}" $job | query)
         }} (timeout assumed){{ end }}.
    {{ end }}{{ end }}
    """

_THRESHOLD = """
    {{- range printf "max(nccl_stall_threshold_seconds{%s})" $job | query }}Threshold:
      {{- if printf `time() - nccl_job:stall_start_timestamp_seconds:min{%[1]s}
        >= nccl_job:stall_timeout_seconds:min{%[1]s} * <ratio>
        unless on () nccl_job:certain_stall:since_seconds{%[1]s}` $job | query }}
        {{- range query "<ratio>" }} {{ humanizePercentage .Value }}{{ end }} of the job's timeout. Raise that, or set
      {{- else if printf `nccl_excused_seconds{%[1]s,reason="input"}
        unless on () nccl_job:waiting_ranks:sum{%[1]s,op!~"<fed_ops>"}` $job | query }}
        {{- "" }} <feed_minutes> minutes without input, or half of a timeout above <usual_minutes> minutes.
        {{- "" }} Raise the job's timeout, or set
      {{- else }}{{ $threshold := .Value }}
        {{- with printf "max(nccl_longest_wait_seconds{%s}) * 2 > %f" $job $threshold | query }}
          {{- "" }} {{ humanizeDuration (first .).Value }}, twice the longest earlier wait at that line.
        {{- else }} {{ humanizeDuration $threshold }} without progress.{{ end }} Set
      {{- end }} NCCL_EXPORTER_STALL_AFTER in the job to allow more.
    {{ end }}
    """

_IDLE_GPUS = """
    {{- range printf `(max(nccl_job:world_size:max{%[1]s}) or sum(nccl_job:ranks:sum{%[1]s}))
      - (sum(nccl_job:ranks:sum{%[1]s,state="running"}) or vector(0))` $job | query -}}
      GPUs idle: {{ .Value }}.
    {{ end }}
    """

_FAULT = """
    {{- if eq $labels.fault "job" }}<fault_of_job>
    {{- else if eq $labels.fault "infrastructure" }}<fault_of_infrastructure>
    {{- else }}<fault_of_unknown>{{ end }}
    """


_REPORT = """
    {{- with query `nccl_setting:responder_url{url!=""}` }}
    Report: {{ reReplaceAll "/+$" "" (first .).Labels.url }}/incidents/find
      {{- "" }}?namespace={{ urlquery $labels.training_namespace }}&job={{ urlquery $labels.training_job }}
      TIMES
    {{- end }}
    """
# The times tell the responder which of the job's incidents is meant.
_STALL_REPORT = _REPORT.replace(
    "TIMES",
    """{{- range query "time()" }}&at={{ printf "%.0f" .Value }}{{ end }}
      {{- range printf "nccl_job:stall_start_timestamp_seconds:min{%s}" $job | query -}}
        &since={{ printf "%.0f" .Value }}
      {{- end }}""",
)
_TIMEOUT_REPORT = _REPORT.replace(
    "TIMES",
    """{{- range printf "max(nccl_last_timeout_timestamp_seconds{%s})" $job | query -}}
        &failed={{ printf "%.0f" .Value }}
      {{- end }}""",
)
FAILURE_REPORT = cleandoc(_REPORT.replace("TIMES", '{{- "" }}&failed={{ printf "%.0f" $value }}'))

# A job chooses its own name, so each word is quoted for a shell. The backslash is for fish's sake.
# A `--` comes only where it must, since it keeps a reader from adding flags at the end.
INSPECT = r"""
    {{ $url := $externalURL -}}
    {{ with query `nccl_setting:prometheus_url{url!=""}` }}{{ $url = (first .).Labels.url }}{{ end -}}
    See every rank: nccl-exporter inspect --prometheus '{{ $url | <quoted> }}'
    {{- with $labels.cluster }} --cluster='{{ . | <quoted> }}'{{ end }}
    {{- if match "^-" (print $labels.training_namespace $labels.training_job) }} --{{ end }} '
    {{- with $labels.training_namespace }}{{ . | <quoted> }}/{{ end }}
    {{- $labels.training_job | <quoted> }}'
    """.replace("<quoted>", r"reReplaceAll `['\\]` `'\$0'`")

STALL_DESCRIPTION = "\n".join(
    map(
        _filled,
        [
            _SUSPECTS,
            _NO_SUSPECT,
            _CYCLE,
            _SIDES,
            _BREAKDOWNS,
            _FAILED_LINKS,
            _TIMING_HINT,
            _UNREACHABLE_NODES,
            _GPU_ALERTS,
            _WAITERS,
            _WATCHDOG,
            _THRESHOLD,
            _IDLE_GPUS,
            _FAULT,
            _STALL_REPORT,
            INSPECT,
        ],
    )
)

RANK_DESCRIPTION = """
    {{- range printf "topk(1, nccl_rank:suspect:info{%s,rank=%q,node=%q})" $job $labels.rank $labels.node | query -}}
      State: {{ .Labels.state }}{{ with .Labels.frame }}, at {{ . }}{{ end }}. Evidence: {{ .Labels.basis }}.
    {{- end }}
    """

_TIMEOUT = """
    {{- range printf `count(group by (rank) (nccl_watchdog_timeouts_total{%s,rank!=""} > 0))` $job | query -}}
      Ranks that logged a timeout:
      {{- if printf `nccl_watchdog_timeouts_total{%s,rank=""} > 0` $job | query }} at least{{ end }} {{ .Value }}.
    {{ end }}
    {{- range printf "nccl_job:root_cause:timestamp_seconds{%s}" $job | query -}}
      Cause in the logs: {{ .Labels.cause }}.
    {{ end }}
    {{- /* The ranks of a logged fault; else those that are still waited for; else those that a timeout blames. */}}
    {{- with printf `group by (rank) (
      nccl_rank:root_suspect:info{%[1]s,cause!~"<waiting>"}
      or on () nccl_rank:suspect:info{%[1]s}
      or on () nccl_rank:root_suspect:info{%[1]s})`
      $job | query | sortByLabel "rank" }}Suspect ranks:
      {{- range $i, $_ := . }}{{ if lt $i 16 }}{{ if $i }},{{ end }} {{ .Labels.rank }}{{ end }}{{ end }}.
    {{ end }}
    """.replace("<waiting>", TIMEOUTS)

_VICTIMS = '{{- "" }}A rank that logs a timeout was waiting, and is rarely the cause.'

TIMEOUT_DESCRIPTION = "\n".join(map(cleandoc, [_TIMEOUT, _FAILED_LINKS, _VICTIMS, _TIMEOUT_REPORT]))
