{{- if include "nccl-exporter.responder.enabled" . }}
{{- $own := .Values.responder }}
{{- $name := include "nccl-exporter.responder.fullname" . }}
{{- $files := omit $own.configSecret "name" }}
{{- if and .Values.tls.secretName (not $files.nodes) }}
{{- fail "the daemons serve TLS, so responder.configSecret.nodes must say how to reach them" }}
{{- end }}
{{- if and (not $own.configSecret.name) (values $files | compact) }}
{{- fail "responder.configSecret names files, and so needs a name" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "nccl-exporter.responder.metadata" (dict "root" .) }}
spec:
  # The database takes one responder at a time.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "nccl-exporter.responder.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "nccl-exporter.responder.selectorLabels" . | nindent 8 }}
      {{- if not (include "nccl-exporter.wanted" (dict "root" . "enabled" .Values.podMonitor.enabled "kind" "PodMonitor")) }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $own.port | quote }}
        prometheus.io/scheme: {{ ternary "http" "https" (empty $files.web) }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ not (empty $own.actions) }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") $own.nodeSelector | toYaml | nindent 8 }}
      {{- with $own.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        {{- toYaml $own.podSecurityContext | nindent 8 }}
      containers:
        - name: responder
          image: {{ include "nccl-exporter.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - respond
            - {{ required "responder.prometheusUrl must say where Prometheus is" $own.prometheusUrl | print "--prometheus=" | quote }}
            - --web.listen-address=:{{ $own.port }}
            - --storage.path=/var/lib/nccl-responder
            - {{ print "--storage.retention.time=" $own.retention.time | quote }}
            - {{ print "--storage.retention.size=" $own.retention.size | quote }}
            - --log.level={{ .Values.logLevel }}
            {{- with $own.cluster }}
            - {{ print "--cluster=" . | quote }}
            {{- end }}
            {{- with $own.alertmanagerUrl }}
            - {{ print "--alertmanager=" . | quote }}
            {{- end }}
            {{- with $own.actions }}
            - --actions={{ join "," . }}
            - --actions.job-budget={{ $own.budget.job | int }}
            - --actions.cluster-budget={{ $own.budget.cluster | int }}
            {{- end }}
            {{- if $own.dryRun }}
            - --actions.dry-run
            {{- end }}
            {{- range $kind, $file := $files }}
            {{- if $file }}
            - {{ printf "--%s.config.file=/etc/nccl-responder/%s" $kind $file | quote }}
            {{- end }}
            {{- end }}
            {{- with $own.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: web, containerPort: {{ $own.port }}}
          startupProbe:
            {{- include "nccl-exporter.responder.healthCheck" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            {{- include "nccl-exporter.responder.healthCheck" . | nindent 12 }}
            periodSeconds: 30
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/nccl-responder}
            {{- include "nccl-exporter.tokenMount" . | nindent 12 }}
            {{- if $own.configSecret.name }}
            - {name: config, mountPath: /etc/nccl-responder, readOnly: true}
            {{- end }}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $own.volume.existingClaim | default $name | quote }}}
        {{- include "nccl-exporter.tokenVolume" . | nindent 8 }}
        {{- with $own.configSecret.name }}
        - name: config
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
---
apiVersion: v1
kind: Service
{{ include "nccl-exporter.responder.metadata" (dict "root" .) }}
spec:
  selector:
    {{- include "nccl-exporter.responder.selectorLabels" . | nindent 4 }}
  ports:
    - {name: web, port: {{ $own.port }}, targetPort: web}
{{- if not $own.volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "nccl-exporter.responder.metadata" (dict "root" . "annotations" (dict "helm.sh/resource-policy" "keep")) }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $own.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $own.volume.size | quote }}
{{- end }}
{{- if include "nccl-exporter.wanted" (dict "root" . "enabled" .Values.podMonitor.enabled "kind" "PodMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "nccl-exporter.responder.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "nccl-exporter.responder.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: web
      interval: 30s
      scheme: {{ ternary "http" "https" (empty $files.web) }}
      {{- if and $files.web .Values.podMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml .Values.podMonitor.tlsConfig | nindent 8 }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: nccl-responder}
        {{- with $own.cluster }}
        - {action: replace, targetLabel: cluster, replacement: {{ quote . }}}
        {{- end }}
{{- end }}
{{- if ne (toString ($own.networkPolicy).enabled) "false" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nccl-exporter.responder.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "nccl-exporter.responder.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with concat .Values.networkPolicy.from $own.alsoAdmit }}
  ingress:
    - ports:
        - {protocol: TCP, port: {{ $own.port }}}
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
