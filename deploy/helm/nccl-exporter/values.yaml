# What the exporter may see. docs/security.md says what each profile grants, and what is lost without it.
#   minimal   non-root, no host PIDs, no capabilities: logs, NVML, and the probe through a shared folder
#   standard  host PIDs, SYS_PTRACE and DAC_READ_SEARCH: adds processes and stacks
#   full      privileged: adds the kernel log
profile: standard

image:
  # A release's chart names the release's image. From a checkout, build deploy/Dockerfile, push it, and name it here.
  repository: localhost/nccl-exporter
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""

port: 10128
logLevel: info
stall:
  after: ""  # --stall.after; empty keeps the daemon's default
  max: ""  # --stall.max
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

nvml:
  # How the pod reaches the driver. No mode reserves a GPU.
  #   runtime  the NVIDIA container runtime
  #   nri      the GPU Operator with its NRI plugin on; install into the Operator's namespace
  #   gke      GKE's driver folder; makes the container privileged
  #   none     no GPU metrics
  mode: runtime
  # For mode runtime. "auto" takes the RuntimeClass `nvidia` if the cluster has one; `helm template` and
  # Argo CD cannot look, so name it there. "" takes the node's default runtime.
  runtimeClassName: auto
  # Open NVML blocks the unloading of the driver. When the GPU Operator pauses a node:
  #   leave  the pod leaves, and the Operator does not wait for it
  #   wait   the Operator waits until it has left; needs Operator 26.7 or newer, or no node is selected
  #   stay   the pod stays
  duringDriverUpgrade: leave

probe:
  # Place the probe on each node, for pods to mount.
  install: true
  hostPath: /var/lib/nccl-exporter/probe
  admissionPolicy:
    # Inject the probe into GPU containers in namespaces labelled nccl-exporter/probe=enabled.
    # Needs MutatingAdmissionPolicy: Kubernetes 1.36, or 1.34 with that feature switched on.
    # LIMIT: this sets PYTHONPATH. One from the pod's spec (env or envFrom) is kept. One that only the IMAGE
    # sets (ENV PYTHONPATH=...) is replaced, since admission cannot see images: repeat it in the pod's spec.
    enabled: false
    # Also switch on PyTorch's timing of collectives, which gives latency and finds a slow GPU. It stays off in a
    # rank with CUDA_DEVICE_MAX_CONNECTIONS=1, and in a container that sets NCCL_EXPORTER_TIMING=0.
    timing: false

# The pod runs on nodes that have any of these labels. [] selects every node.
gpuNodeLabels:
  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
  - {key: cloud.google.com/gke-accelerator, operator: Exists}
  - {key: k8s.amazonaws.com/accelerator, operator: Exists}
  - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  - {key: eks.amazonaws.com/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
nodeSelector: {}
# A job may run behind any taint, nvidia.com/gpu among them, and an unwatched node hides its ranks.
tolerations:
  - operator: Exists
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# Merged over the profile's own, for example seLinuxOptions: {type: spc_t}.
securityContext: {}
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1

# No CPU limit: a throttled monitor is late.
resources:
  requests:
    cpu: 20m
    memory: 96Mi
  limits:
    memory: 512Mi

serviceAccount:
  create: true
  name: ""
rbac:
  # A ClusterRole to list and watch pods, and to read their Jobs and StatefulSets, which give each job its name.
  create: true

token:
  # Stacks and incidents are shown only with a token. Kubernetes makes it, for a service account that has no rights.
  # To use your own, name a Secret with the key `token` and the label nccl-exporter/token=true.
  existingSecret: ""

tls:
  # A Secret with tls.crt and tls.key. Empty serves plain HTTP.
  secretName: ""
  # Demand a client certificate signed by the Secret's ca.crt.
  requireClientCertificate: false

# "auto" creates the object if the cluster has the Prometheus Operator's CRD for it.
# kube-prometheus-stack takes only objects with the label `release: <its release name>`.
podMonitor:
  enabled: auto
  labels: {}
  interval: 15s
  tlsConfig: {}
  relabelings: []
  metricRelabelings: []

prometheusRule:
  enabled: auto
  labels: {}
  # Overrides the constants `nccl_setting:<name>` of deploy/prometheus/settings.rules.yml, for example
  # {shadow_mode: 1, grafana_url: "https://grafana.example.com"}.
  settings: {}

alertmanagerConfig:
  # For each namespace, a receiver in the Prometheus Operator's form, without a name. Each gets an AlertmanagerConfig
  # that routes the alerts of that namespace's jobs. The release's own namespace gets those about GPUs and exporters.
  # For example: {research: {webhookConfigs: [{url: "http://pager.example.com/alerts"}]}}
  receivers: {}
  labels: {}

dashboards:
  # A ConfigMap for each dashboard, for Grafana's sidecar.
  enabled: false
  namespace: ""  # the release's
  labels:
    grafana_dashboard: "1"
  annotations: {}

networkPolicy:
  enabled: false
  # Who may scrape. [] admits nobody but the node itself.
  from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # The only traffic let out is to the API server: its ports and, if you know them, its addresses.
  apiServerPorts: [443, 6443]
  apiServerCIDRs: []

# Keeps each incident, and can restart hung jobs. Paging does not depend on it. See docs/responder.md.
responder:
  enabled: false
  prometheusUrl: ""  # such as http://prometheus-operated.monitoring:9090
  cluster: ""  # its `cluster` label, where that Prometheus has several clusters
  alertmanagerUrl: ""  # where actions look for silences; by default, wherever that Prometheus sends its alerts
  port: 10129
  # Any of event, condition and delete-pod. The pod gets the rights that these need, and no others.
  actions: []
  # Only record what would have been done. The pod then gets no right to change anything.
  dryRun: false
  # How many incidents may be acted on in any hour.
  budget:
    job: 2
    cluster: 10
  retention:
    time: 90d
    size: 2GB
  volume:
    # The claim is kept when the release is uninstalled.
    size: 5Gi
    storageClassName: ""  # the cluster's default
    existingClaim: ""
  # A Secret with config files and their certificates, and the key of each file in it.
  configSecret:
    name: ""
    web: ""  # --web.config.file: its own TLS and client certificates
    nodes: ""  # --nodes.config.file: needed if the daemons serve TLS
    prometheus: ""  # --prometheus.config.file
    alertmanager: ""  # --alertmanager.config.file
  networkPolicy:
    # Admit only networkPolicy.from and alsoAdmit. It holds whether or not networkPolicy.enabled is set.
    enabled: true
  # Who else may reach it, such as an ingress controller.
  alsoAdmit: []
  extraArgs: []
  nodeSelector: {}
  tolerations: []
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  resources:
    requests:
      cpu: 20m
      memory: 128Mi
    limits:
      memory: 1Gi
