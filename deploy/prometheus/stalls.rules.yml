# Joins what each node sees into one verdict per job, and pages on it. Needs settings.rules.yml.
# Each rule reads the ones above it, so they share a group and their order matters.
groups:
  - name: nccl-stalls
    interval: 10s
    rules:
      # --- The job's current attempt

      - record: nccl_job:start_timestamp_seconds:max
        expr: max by (cluster, training_namespace, training_job) (nccl_job_start_timestamp_seconds)
      - record: nccl_job:last_progress_timestamp_seconds:max
        expr: max by (cluster, training_namespace, training_job) (nccl_job_last_progress_timestamp_seconds)

      # A node holds an earlier attempt if its ranks last ran, or had all ended, before the job started elsewhere.
      - record: nccl_node:superseded:info
        expr: |
          group by (cluster, training_namespace, training_job, node) (
            (
              nccl_job_last_progress_timestamp_seconds
              < on (cluster, training_namespace, training_job) group_left () nccl_job:start_timestamp_seconds:max
            )
            >= on (cluster, training_namespace, training_job, node) group_left ()
            max by (cluster, training_namespace, training_job, node) (nccl_job_start_timestamp_seconds)
            or (
              max by (cluster, training_namespace, training_job, node) (nccl_rank_exit_timestamp_seconds)
              < on (cluster, training_namespace, training_job) group_left () nccl_job:start_timestamp_seconds:max
              and on (cluster, training_namespace, training_job, node) nccl_job_live_ranks == 0
            )
          )

      # The inner max counts a node once when two scrape jobs cover it.
      - record: nccl_job:ranks:sum
        expr: |
          sum by (cluster, training_namespace, training_job, state) (
            max by (cluster, training_namespace, training_job, node, state) (nccl_job_ranks)
            unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
          )
      - record: nccl_job:world_size:max
        expr: max by (cluster, training_namespace, training_job) (nccl_world_size)
      - record: nccl_job:unseen_ranks:sum
        expr: nccl_job:world_size:max - sum without (state) (nccl_job:ranks:sum)

      # A finished job lingers with 0 live ranks, so a node that vanishes above 0 was lost, or its exporter was.
      - record: nccl_node:unreachable_ranks:max
        expr: |
          max by (cluster, training_namespace, training_job, node) (last_over_time(nccl_job_live_ranks[15m]) > 0)
          unless on (cluster, node) nccl_exporter_build_info
          unless on (cluster, training_namespace, training_job) nccl_job:unseen_ranks:sum <= 0

      - record: nccl_job:muted:info
        expr: |
          group by (cluster, training_namespace, training_job) (
            nccl_job_paging_enabled == 0 unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
          )

      # --- Who waits

      # An earlier attempt's waiters count until the new attempt makes progress: they may be what blocks it.
      - record: nccl_node:waiting_ranks:max
        expr: |
          max by (cluster, training_namespace, training_job, node, op, basis) (nccl_waiting_ranks > 0)
          unless on (cluster, training_namespace, training_job, node) (
            nccl_node:superseded:info
            and on (cluster, training_namespace, training_job)
            nccl_job:last_progress_timestamp_seconds:max > nccl_job:start_timestamp_seconds:max
          )
      - record: nccl_job:waiting_ranks:sum
        expr: sum without (node) (nccl_node:waiting_ranks:max)
      - record: nccl_job:stall_start_timestamp_seconds:min
        expr: |
          min by (cluster, training_namespace, training_job) (
            nccl_stall_start_timestamp_seconds and on (cluster, training_namespace, training_job, node) nccl_node:waiting_ranks:max
          )
      - record: nccl_job:stall_timeout_seconds:min
        expr: |
          min by (cluster, training_namespace, training_job) (nccl_stall_timeout_seconds)
          and nccl_job:stall_start_timestamp_seconds:min
          or nccl_job:stall_start_timestamp_seconds:min * 0 + scalar(max(nccl_setting:assumed_timeout_seconds))

      # --- Who they wait for

      - record: nccl_node:exit_timestamp_seconds:min
        expr: |
          min by (cluster, training_namespace, training_job, node) (
            nccl_rank_exit_timestamp_seconds
            > on (cluster, training_namespace, training_job) group_left () nccl_job:start_timestamp_seconds:max
          )
      - record: nccl_job:exit_timestamp_seconds:min
        expr: min without (node) (nccl_node:exit_timestamp_seconds:min)

      # Later exits are consequences. The order is in doubt while a rank is unseen, or when two nodes had exits
      # within 2 s. Then only an exit that no peer's death causes counts: a clean one, or SIGKILL.
      - record: nccl_rank:first_exit:info
        expr: |
          group by (cluster, training_namespace, training_job, rank, node) (
            nccl_rank_exit_timestamp_seconds
            == on (cluster, training_namespace, training_job) group_left () nccl_job:exit_timestamp_seconds:min
          )
          unless on (cluster, training_namespace, training_job, rank) (
            nccl_rank_exit_timestamp_seconds
            and on (cluster, training_namespace, training_job) (
              nccl_job:unseen_ranks:sum > 0
              or nccl_node:unreachable_ranks:max
              or count without (node) (
                nccl_node:exit_timestamp_seconds:min - 2
                < ignoring (node) group_left () nccl_job:exit_timestamp_seconds:min
              ) > 1
            )
            unless on (cluster, training_namespace, training_job, rank) (nccl_rank_exit_code == 0 or nccl_rank_exit_code == -9)
          )

      # Halted, and behind an awaited collective or awaited as a peer. A passive rank has no numbers to compare.
      # One of a batch's several peers may have done its part, so it counts only when every other rank waits.
      - record: nccl_rank:awaited:info
        expr: |
          group by (cluster, training_namespace, training_job, rank, node, state, basis, fault, frame) (
            (
              nccl_halted_info{state!="exited"}
              or nccl_halted_info and on (cluster, training_namespace, training_job, rank, node) nccl_rank:first_exit:info
            )
            and on (cluster, training_namespace, training_job, rank, node) (
              nccl_halted_seqnum < on (cluster, training_namespace, training_job, group) group_left ()
              max by (cluster, training_namespace, training_job, group) (
                nccl_awaited_seqnum unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
              )
              or nccl_halted_info and on (cluster, training_namespace, training_job, rank) (
                nccl_awaited_peer unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
              )
              or nccl_halted_info and on (cluster, training_namespace, training_job, rank) (
                nccl_awaited_batch_peer unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
              ) and on (cluster, training_namespace, training_job) (
                nccl_job:world_size:max - ignoring (state) nccl_job:ranks:sum{state="waiting"} == 1
              )
              or nccl_halted_info{basis="passive"} and on (cluster, training_namespace, training_job) nccl_job:waiting_ranks:sum
            )
          )
          unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info

      # A mismatch is found by the exporter, which sees the operations. It yields to a halted rank.
      - record: nccl_rank:candidate:info
        expr: |
          nccl_rank:awaited:info
          or on (cluster, training_namespace, training_job) (
            label_replace(label_replace(label_replace(
              group by (cluster, training_namespace, training_job, rank, node) (nccl_stall_suspect_info{cause="mismatch"}),
              "state", "mismatch", "", ""), "basis", "probe", "", ""), "fault", "job", "", "")
            unless on (cluster, training_namespace, training_job, node) nccl_node:superseded:info
          )

      # --- Clocks. Each keeps its own earlier value while the condition holds, like a "for" that is a setting.

      - record: nccl_rank:candidate:since_seconds
        expr: |
          nccl_rank:candidate:since_seconds and on (cluster, training_namespace, training_job, rank, node) nccl_rank:candidate:info
          or group by (cluster, training_namespace, training_job, rank, node) (nccl_rank:candidate:info) * time()

      # The verdict. Nodes are scraped at different moments, so an old view of one can make a rank look late:
      # it is named only after its node has been scraped again.
      - record: nccl_rank:suspect:info
        expr: |
          nccl_rank:candidate:info
          and on (cluster, training_namespace, training_job, rank, node) (
            nccl_rank:candidate:since_seconds <= time() - scalar(max(nccl_setting:confirm_seconds))
            and nccl_rank:candidate:since_seconds < max by (cluster, training_namespace, training_job, rank, node) (
              timestamp(nccl_halted_info) or timestamp(nccl_stall_suspect_info{cause="mismatch"})
            )
          )

      - record: nccl_job:certain_stall:info
        expr: group by (cluster, training_namespace, training_job) (nccl_rank:candidate:info{basis="probe", state!="busy"})
      - record: nccl_job:certain_stall:since_seconds
        expr: nccl_job:certain_stall:since_seconds and nccl_job:certain_stall:info or nccl_job:certain_stall:info * time()

      - record: nccl_job:unexplained_wait:info
        expr: |
          group by (cluster, training_namespace, training_job) (nccl_job:waiting_ranks:sum)
          unless on (cluster, training_namespace, training_job) nccl_rank:suspect:info
      - record: nccl_job:unexplained_wait:since_seconds
        expr: |
          nccl_job:unexplained_wait:since_seconds and nccl_job:unexplained_wait:info
          or nccl_job:unexplained_wait:info * time()

      # --- The page

      # Confidence sets the delay. In order: a halted suspect; no suspect, unless the others wait for a slow
      # start; anything else, at a share of the timeout, once a suspect has had time to be confirmed.
      - record: nccl_job:page_due:info
        expr: |
          group by (cluster, training_namespace, training_job) (
            (
              nccl_job:certain_stall:since_seconds <= time() - scalar(max(nccl_setting:confirm_seconds))
              and on (cluster, training_namespace, training_job) nccl_rank:suspect:info{basis="probe", state!="busy"}
            )
            or (
              nccl_job:unexplained_wait:since_seconds <= time() - scalar(max(nccl_setting:no_suspect_seconds))
              and on (cluster, training_namespace, training_job) nccl_job:waiting_ranks:sum{basis="probe"}
              unless on (cluster, training_namespace, training_job) (
                nccl_job:ranks:sum{state="starting"}
                unless on (cluster, training_namespace, training_job) (
                  nccl_node:superseded:info and on (cluster, training_namespace, training_job, node) nccl_node:waiting_ranks:max
                )
              )
            )
            or (
              time() - nccl_job:stall_start_timestamp_seconds:min
              >= nccl_job:stall_timeout_seconds:min * scalar(max(nccl_setting:timeout_ratio))
              and on (cluster, training_namespace, training_job) (
                nccl_rank:suspect:info
                or nccl_job:unexplained_wait:since_seconds <= time() - 2 * scalar(max(nccl_setting:confirm_seconds))
              )
            )
          )
          unless on (cluster, training_namespace, training_job) (nccl_job:muted:info or nccl_job:ranks:sum{state="terminating"})

      # Whose fault it looks like. The first line that applies to a job wins.
      - record: nccl_job:stall_fault:info
        expr: |
          group by (cluster, training_namespace, training_job, fault) (
            nccl_rank:suspect:info{fault="infrastructure"}
            or on (cluster, training_namespace, training_job) nccl_rank:suspect:info{fault="job"}
            or on (cluster, training_namespace, training_job) label_replace(
              nccl_node:unreachable_ranks:max
              or nccl_node:waiting_ranks:max and on (cluster, node) ALERTS{
                alertname=~"NcclGpu(Lost|CriticalXid|UncorrectableEcc|NvlinkDown)", alertstate="firing"
              },
              "fault", "infrastructure", "", ""
            )
            or on (cluster, training_namespace, training_job) label_replace(
              nccl_stall_cause_info{cause=~"mismatch|cycle"}, "fault", "job", "", ""
            )
            or on (cluster, training_namespace, training_job) label_replace(nccl_job:waiting_ranks:sum, "fault", "unknown", "", "")
          )
          and on (cluster, training_namespace, training_job) nccl_job:waiting_ranks:sum

      # A change of label would be a second page, so an open page keeps its own labels for as long as the stall
      # lasts or the whole job is out of sight. None opens for a stall whose timeout has paged already.
      - alert: NcclJobStalled
        expr: |
          group by (cluster, training_namespace, training_job, fault) (ALERTS{alertname="NcclJobStalled", alertstate="firing"})
          and on (cluster, training_namespace, training_job) (
            nccl_rank:suspect:info
            or nccl_job:unexplained_wait:since_seconds <= time() - scalar(max(nccl_setting:confirm_seconds))
            or nccl_node:unreachable_ranks:max unless on (cluster, training_namespace, training_job) nccl_job:ranks:sum
          )
          or (
            nccl_job:stall_fault:info
            and on (cluster, training_namespace, training_job) nccl_job:page_due:info
            unless on (cluster, training_namespace, training_job) (
              ALERTS{alertname="NcclJobStalled", alertstate="firing"}
              or ALERTS{alertname="NcclWatchdogTimeout", alertstate="firing", follows=""}
              and on (cluster, training_namespace, training_job)
              max by (cluster, training_namespace, training_job) (nccl_last_timeout_timestamp_seconds)
              > nccl_job:stall_start_timestamp_seconds:min
            )
          )
        keep_firing_for: 1m
        labels:
          severity: '{{ if query "nccl_setting:shadow_mode == 1" }}shadow{{ else }}critical{{ end }}'
        annotations:
          summary: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- $suspects := printf "nccl_rank:suspect:info{%s}" $job | query -}}
            Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} is stalled:
            {{- if eq (len $suspects) 1 }}{{ with first $suspects }} rank {{ .Labels.rank }} on {{ .Labels.node }}
              {{- if eq .Labels.state "mismatch" }} made a different call
              {{- else if eq .Labels.state "exited" }} exited
              {{- else }} is {{ .Labels.state }}{{ end }}{{ end }}
            {{- else if $suspects }} {{ len $suspects }} ranks hold it up
            {{- else }} no rank can be named{{ end }}
          # Zero padding makes the text sort a numeric one.
          suspect_ranks: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- $padded := printf `label_replace(group by (rank) (nccl_rank:suspect:info{%s}), "order", "0000000$1", "rank", "(.*)")` $job -}}
            {{- range $i, $_ := printf `label_replace(%s, "order", "$1", "order", ".*(.{8})")` $padded | query | sortByLabel "order" }}
              {{- if lt $i 256 }}{{ if $i }},{{ end }}{{ .Labels.rank }}{{ end }}
            {{- end }}
          suspect_nodes: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- range $i, $_ := printf "group by (node) (nccl_rank:suspect:info{%s})" $job | query | sortByLabel "node" }}
              {{- if lt $i 32 }}{{ if $i }},{{ end }}{{ .Labels.node }}{{ end }}
            {{- end }}
          description: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- $suspects := printf "nccl_rank:suspect:info{%s}" $job | query | sortByLabel "rank" -}}
            {{- range $i, $_ := $suspects }}{{ if lt $i 4 -}}
              Rank {{ .Labels.rank }} on {{ .Labels.node }}
              {{- with printf "nccl_rank_info{%s,rank=%q,node=%q}" $job .Labels.rank .Labels.node | query }}{{ with first . }}
                {{- with .Labels.training_pod }}, pod {{ . }}{{ end }}
                {{- with .Labels.uuid }}, GPU {{ with printf "nccl_gpu_info{uuid=%q}" . | query }}{{ (first .).Labels.gpu }} {{ end }}({{ . }}){{ end }}
              {{- end }}{{ end }}:
              {{- if eq .Labels.state "mismatch" }} called a different collective than its peers{{ else }} {{ .Labels.state }}{{ end }}
              {{- with .Labels.frame }} at {{ . }}{{ end }}.
            {{ end }}{{ end }}
            {{- if gt (len $suspects) 4 }}There are {{ len $suspects }} suspects in all.
            {{ end }}
            {{- if not $suspects }}No rank can be named.
              {{- range printf `group by (cause) (nccl_stall_cause_info{%s,cause=~"mismatch|cycle"})` $job | query | sortByLabel "cause" }}
                {{- if eq .Labels.cause "cycle" }} Ranks wait for each other in a cycle.{{ else }} Ranks called different collectives.{{ end }}
              {{- end }}
              {{- with printf "nccl_job:ranks:sum{%s}" $job | query | sortByLabel "state" }} Ranks:
                {{- range $i, $_ := . }}{{ if $i }},{{ end }} {{ .Value }} {{ .Labels.state }}{{ end }}
                {{- range printf "nccl_job:unseen_ranks:sum{%s} > 0" $job | query }}, {{ .Value }} not seen{{ end }}.
              {{- end }}
            {{ end }}
            {{- with printf "nccl_node:unreachable_ranks:max{%s}" $job | query | sortByLabel "node" }}Unreachable:
              {{- range $i, $_ := . }}{{ if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.node }}{{ end }}{{ end }}
              {{- if gt (len .) 8 }} ({{ len . }} nodes in all){{ end }}.
            {{ end }}
            {{- range printf `topk(4, ALERTS{cluster=%q,alertname=~"NcclGpu.+",alertstate="firing"} and on (node) nccl_job_live_ranks{%s})` $labels.cluster $job | query | sortByLabel "node" -}}
              {{ .Labels.alertname }} is firing on {{ .Labels.node }}{{ with .Labels.gpu }}, GPU {{ . }}{{ end }}.
            {{ end }}
            {{- with printf "sum by (op) (nccl_job:waiting_ranks:sum{%s})" $job | query | sortByLabel "op" }}Waiting:
              {{- range $i, $_ := . }}{{ if $i }},{{ end }} {{ .Value }} in {{ if eq .Labels.op "unknown" }}an unknown operation{{ else }}{{ .Labels.op }}{{ end }}{{ end }}.
            {{ end }}
            {{- range printf "round(nccl_job:stall_start_timestamp_seconds:min{%[1]s} + nccl_job:stall_timeout_seconds:min{%[1]s} - time())" $job | query }}
              {{- if gt .Value 0.0 }}The watchdog fires in {{ humanizeDuration .Value }}{{ else }}The watchdog is overdue{{ end }}
              {{- if not (printf "nccl_stall_timeout_seconds{%s}" $job | query) }} (timeout assumed){{ end }}.
            {{ end }}
            {{- range printf `(max(nccl_job:world_size:max{%[1]s}) or sum(nccl_job:ranks:sum{%[1]s})) - (sum(nccl_job:ranks:sum{%[1]s,state="running"}) or vector(0))` $job | query -}}
              GPUs idle: {{ .Value }}.
            {{ end }}
            {{- if eq $labels.fault "unknown" }}Whose fault it is cannot be told.{{ else }}The fault looks like the {{ $labels.fault }}'s.{{ end }}
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccljobstalled'
          dashboard_url: &job_dashboard |-
            {{ range query "topk(1, nccl_setting:grafana_url)" }}{{ .Labels.url }}{{ end }}/d/nccl-job
            {{- "" }}?var-training_namespace={{ urlquery $labels.training_namespace }}&var-training_job={{ urlquery $labels.training_job }}

      - alert: NcclRankStalled
        expr: |
          group by (cluster, training_namespace, training_job, rank, node) (nccl_rank:suspect:info)
          and on (cluster, training_namespace, training_job) (
            nccl_job:page_due:info or ALERTS{alertname="NcclJobStalled", alertstate="firing"}
          )
          and on (cluster, training_namespace, training_job) count by (cluster, training_namespace, training_job) (nccl_rank:suspect:info) <= 256
        labels:
          severity: info
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.node }} holds up job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}
          description: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- range printf "topk(1, nccl_rank:suspect:info{%s,rank=%q,node=%q})" $job $labels.rank $labels.node | query -}}
              State: {{ .Labels.state }}{{ with .Labels.frame }}, at {{ . }}{{ end }}. Evidence: {{ .Labels.basis }}.
            {{- end }}
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclrankstalled'
          dashboard_url: *job_dashboard

      # --- The timeout

      # The last moment that the page was open, kept for a day.
      - record: nccl_job:last_page:timestamp_seconds
        expr: |
          group by (cluster, training_namespace, training_job) (ALERTS{alertname="NcclJobStalled", alertstate="firing"}) * time()
          or nccl_job:last_page:timestamp_seconds > time() - 86400

      - record: nccl_job:recent_timeout:timestamp_seconds
        expr: |
          max by (cluster, training_namespace, training_job) (nccl_last_timeout_timestamp_seconds)
          > time() - scalar(max(nccl_setting:log_event_seconds))
          unless nccl_job:muted:info

      # It always fires, but does not page after a stall that paged, or after the job was told to stop.
      - alert: NcclWatchdogTimeout
        expr: |
          label_replace(
            nccl_job:recent_timeout:timestamp_seconds <= nccl_job:last_page:timestamp_seconds + 60,
            "follows", "stall", "", ""
          )
          or on (cluster, training_namespace, training_job) label_replace(
            nccl_job:recent_timeout:timestamp_seconds
            and on (cluster, training_namespace, training_job) (
              nccl_job:ranks:sum{state="terminating"}
              or nccl_last_failure_timestamp_seconds{cause="terminated"}
              > on (cluster, training_namespace, training_job) group_left () nccl_job:start_timestamp_seconds:max
            ),
            "follows", "termination", "", ""
          )
          or on (cluster, training_namespace, training_job) nccl_job:recent_timeout:timestamp_seconds
        labels:
          severity: >-
            {{ if $labels.follows }}info{{ else if query "nccl_setting:shadow_mode == 1" }}shadow{{ else }}critical{{ end }}
        annotations:
          summary: A collective timed out in job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}
          description: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            {{- range printf `count(group by (rank) (nccl_watchdog_timeouts_total{%s,rank!=""} > 0))` $job | query -}}
              Ranks that logged a timeout: {{ .Value }}.
            {{ end }}
            {{- range printf "topk(1, max by (cause) (nccl_last_failure_timestamp_seconds{%s}))" $job | query -}}
              Cause in the logs: {{ .Labels.cause }}.
            {{ end }}
            {{- /* Each node blames from its own logs, so their blame is shown only where one node gives any. */}}
            {{- with printf "group by (rank) (nccl_rank:suspect:info{%[1]s}) or on () (group by (rank) (nccl_failure_suspect_info{%[1]s}) and on () count(group by (instance) (nccl_failure_suspect_info{%[1]s})) == 1)" $job | query | sortByLabel "rank" }}Suspect ranks:
              {{- range $i, $_ := . }}{{ if lt $i 16 }}{{ if $i }},{{ end }} {{ .Labels.rank }}{{ end }}{{ end }}.
            {{ end -}}
            A rank that logs a timeout was waiting, and is rarely the cause.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclwatchdogtimeout'
          dashboard_url: *job_dashboard

      - alert: NcclRanksUnreachable
        expr: |
          nccl_node:unreachable_ranks:max
          unless on (cluster, training_namespace, training_job, node) last_over_time(nccl_job_paging_enabled[15m]) == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Node {{ $labels.node }} of job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} is unreachable
          description: 'Ranks that were alive on it: {{ $value }}. The node is down, or only its exporter is.'
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclranksunreachable'
          dashboard_url: *job_dashboard
