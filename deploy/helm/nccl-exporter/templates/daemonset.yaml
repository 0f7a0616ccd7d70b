{{- $minimal := eq .Values.profile "minimal" -}}
{{- $ranks := include "nccl-exporter.ranksFolder" . -}}
apiVersion: apps/v1
kind: DaemonSet
{{ include "nccl-exporter.metadata" (dict "root" .) }}
spec:
  selector:
    matchLabels:
      {{- include "nccl-exporter.selectorLabels" . | nindent 6 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (include "nccl-exporter.selectorLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) .Values.podAnnotations (include "nccl-exporter.podAnnotations" . | fromYaml) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "nccl-exporter.serviceAccountName" . | quote }}
      hostPID: {{ not $minimal }}
      enableServiceLinks: false
      {{- with include "nccl-exporter.runtimeClassName" . }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict) .Values.nodeSelector (include "nccl-exporter.nodeSelector" . | fromYaml) | toYaml | nindent 8 }}
      {{- with include "nccl-exporter.nodeSelectorTerms" . | trim }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- . | nindent 14 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.probe.install }}
      initContainers:
        # Root, because the kubelet gives host folders to root. The daemon itself cannot change the probe.
        - name: install-probe
          image: {{ include "nccl-exporter.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              nccl-exporter install-probe /probe
              {{- if $minimal }}
              # A pod's sub-folder takes the mode of this folder, and its job may run as any user.
              chmod 0750 /run/nccl-exporter
              mkdir -p {{ $ranks }}
              find {{ $ranks }} -maxdepth 1 -type d -user 0 -exec chmod 0777 {} +
              {{- end }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
            {{- with .Values.securityContext.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: probe, mountPath: /probe}
            {{- if $minimal }}
            - {name: run, mountPath: /run/nccl-exporter}
            {{- end }}
      {{- end }}
      containers:
        - name: exporter
          image: {{ include "nccl-exporter.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.extraArgs }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - name: NCCL_EXPORTER_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NCCL_EXPORTER_WEB_ADVERTISE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            {{- range $name, $value := include "nccl-exporter.settings" . | fromYaml }}
            - {name: NCCL_EXPORTER_{{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- if eq .Values.nvml.mode "runtime" }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          startupProbe:
            {{- include "nccl-exporter.healthCheck" . | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            {{- include "nccl-exporter.healthCheck" . | nindent 12 }}
            periodSeconds: 10
          livenessProbe:
            {{- include "nccl-exporter.healthCheck" . | nindent 12 }}
            periodSeconds: 20
            failureThreshold: 3
          securityContext:
            {{- mergeOverwrite (include "nccl-exporter.securityContext" . | fromYaml) .Values.securityContext | toYaml | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: run, mountPath: /run/nccl-exporter, readOnly: {{ not $minimal }}}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            {{- include "nccl-exporter.tokenMount" . | nindent 12 }}
            {{- if eq .Values.nvml.mode "gke" }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: web, mountPath: /etc/nccl-exporter/web, readOnly: true}
            - {name: tls, mountPath: /etc/nccl-exporter/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: Directory}
        - name: run
          hostPath: {path: /run/nccl-exporter, type: DirectoryOrCreate}
        # A pod's own sysfs has no counters for RDMA ports.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        {{- include "nccl-exporter.tokenVolume" . | nindent 8 }}
        {{- if .Values.probe.install }}
        - name: probe
          hostPath: {path: {{ quote .Values.probe.hostPath }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if eq .Values.nvml.mode "gke" }}
        - name: driver
          hostPath: {path: /home/kubernetes/bin/nvidia, type: Directory}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: web
          configMap: {name: {{ include "nccl-exporter.fullname" $ }}-web}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
