{{- /* What the profile and the NVML mode decide about the DaemonSet's pod. */}}

{{- define "nccl-exporter.securityContext" -}}
{{- $minimal := eq .Values.profile "minimal" }}
{{- $gke := eq .Values.nvml.mode "gke" }}
{{- if and $minimal $gke }}
{{- fail "nvml.mode=gke needs a privileged container, which profile=minimal forbids: set nvml.mode=none or profile=standard" }}
{{- end -}}
readOnlyRootFilesystem: true
runAsUser: {{ ternary 65532 0 $minimal }}
runAsGroup: 0
runAsNonRoot: {{ $minimal }}
{{- if or (eq .Values.profile "full") $gke }}
privileged: true
{{- else }}
allowPrivilegeEscalation: false
seccompProfile:
  type: RuntimeDefault
capabilities:
  drop: [ALL]
  {{- if not $minimal }}
  add: [SYS_PTRACE, DAC_READ_SEARCH]
  {{- end }}
{{- if eq (include "nccl-exporter.unconfinedBy" .) "field" }}
appArmorProfile:
  type: Unconfined
{{- end }}
{{- end }}
{{- end }}

{{- /* The runtime's AppArmor profile forbids reading a privileged pod's processes. The field is new in 1.30. */}}
{{- define "nccl-exporter.unconfinedBy" -}}
{{- if and (eq .Values.profile "standard") (ne .Values.nvml.mode "gke") }}
{{- ternary "field" "annotation" (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- end }}

{{- define "nccl-exporter.podAnnotations" -}}
kubectl.kubernetes.io/default-container: exporter
{{- if eq (include "nccl-exporter.unconfinedBy" .) "annotation" }}
container.apparmor.security.beta.kubernetes.io/exporter: unconfined
{{- end }}
{{- if eq .Values.nvml.mode "nri" }}
nvidia.cdi.k8s.io/container.exporter: management.nvidia.com/gpu=all
{{- end }}
{{- /* A PodMonitor and these together would scrape twice. */}}
{{- if not (include "nccl-exporter.wanted" (dict "root" . "enabled" .Values.podMonitor.enabled "kind" "PodMonitor")) }}
prometheus.io/scrape: "true"
prometheus.io/port: {{ .Values.port | quote }}
prometheus.io/scheme: {{ ternary "http" "https" (empty .Values.tls.secretName) }}
{{- end }}
{{- end }}

{{- define "nccl-exporter.runtimeClassName" -}}
{{- if eq .Values.nvml.mode "runtime" }}
{{- if ne .Values.nvml.runtimeClassName "auto" }}
{{- .Values.nvml.runtimeClassName }}
{{- else if lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia" -}}
nvidia
{{- end }}
{{- end }}
{{- end }}

{{- define "nccl-exporter.nodeSelector" -}}
kubernetes.io/os: linux
{{- if and (ne .Values.nvml.mode "none") (eq .Values.nvml.duringDriverUpgrade "wait") }}
nvidia.com/gpu.deploy.client: "true"
{{- end }}
{{- end }}

{{- /* Terms are alternatives, so each repeats the conditions for stepping aside. */}}
{{- define "nccl-exporter.nodeSelectorTerms" -}}
{{- $notPaused := list }}
{{- if and (ne .Values.nvml.mode "none") (eq .Values.nvml.duringDriverUpgrade "leave") }}
{{- /* Older Operators have no label for other people's pods, but all of them pause their own device plugin. */}}
{{- range list "client" "device-plugin" }}
{{- $paused := list "paused-for-driver-upgrade" "paused-for-mig-change" }}
{{- $notPaused = append $notPaused (dict "key" (print "nvidia.com/gpu.deploy." .) "operator" "NotIn" "values" $paused) }}
{{- end }}
{{- end }}
{{- range .Values.gpuNodeLabels }}
- matchExpressions:
  {{- range prepend $notPaused . }}
    - {{ toJson . }}
  {{- end }}
{{- else }}
{{- with $notPaused }}
- matchExpressions: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The daemon's settings are variables, not flags, so that `kubectl exec ... doctor` sees the same ones. */}}
{{- define "nccl-exporter.settings" -}}
WEB_LISTEN_ADDRESS: ":{{ .Values.port }}"
LOG_LEVEL: {{ .Values.logLevel }}
LOGS: /var/log/pods
PATH_SYSFS: /host/sys
COLLECTOR_SLURM: "false"
{{- with .Values.stall.after }}
STALL_AFTER: {{ quote . }}
{{- end }}
{{- with .Values.stall.max }}
STALL_MAX: {{ quote . }}
{{- end }}
{{- if .Values.tls.secretName }}
WEB_CONFIG_FILE: /etc/nccl-exporter/web/{{ ternary "mutual-tls" "tls" .Values.tls.requireClientCertificate }}.yml
{{- end }}
{{- if eq .Values.profile "minimal" }}
COLLECTOR_PROCESSES: "false"
COLLECTOR_STACKS: "false"
PROBE_DIR: {{ include "nccl-exporter.ranksFolder" . }}
{{- end }}
{{- if eq .Values.profile "full" }}
COLLECTOR_KERNEL: "true"
{{- end }}
{{- if eq .Values.nvml.mode "none" }}
COLLECTOR_NVML: "false"
{{- else if eq .Values.nvml.mode "gke" }}
NVML_LIBRARY: /usr/local/nvidia/lib64/libnvidia-ml.so.1
{{- end }}
{{- end }}

{{- define "nccl-exporter.healthCheck" -}}
{{- if .Values.tls.requireClientCertificate -}}
{{- /* The kubelet has no client certificate. */ -}}
tcpSocket:
  port: metrics
{{- else -}}
httpGet:
  path: /healthz
  port: metrics
  scheme: {{ ternary "HTTP" "HTTPS" (empty .Values.tls.secretName) }}
{{- end }}
timeoutSeconds: 5
{{- end }}
