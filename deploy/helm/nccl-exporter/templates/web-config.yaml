{{- if .Values.tls.secretName }}
apiVersion: v1
kind: ConfigMap
{{ include "nccl-exporter.metadata" (dict "root" . "name" (print (include "nccl-exporter.fullname" .) "-web")) }}
data:
  tls.yml: |
    tls_server_config:
      cert_file: /etc/nccl-exporter/tls/tls.crt
      key_file: /etc/nccl-exporter/tls/tls.key
  mutual-tls.yml: |
    tls_server_config:
      cert_file: /etc/nccl-exporter/tls/tls.crt
      key_file: /etc/nccl-exporter/tls/tls.key
      client_auth_type: RequireAndVerifyClientCert
      client_ca_file: /etc/nccl-exporter/tls/ca.crt
{{- else if .Values.tls.requireClientCertificate }}
{{- fail "tls.requireClientCertificate needs tls.secretName" }}
{{- end }}
