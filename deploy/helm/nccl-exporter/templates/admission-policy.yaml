{{- if .Values.probe.admissionPolicy.enabled }}
{{- $minimal := eq .Values.profile "minimal" }}
{{- $version := "admissionregistration.k8s.io/v1" }}
{{- if semverCompare "<1.36.0-0" .Capabilities.KubeVersion.Version }}
{{- $version = "admissionregistration.k8s.io/v1beta1" }}
{{- end }}
{{- $limit := "Sets PYTHONPATH. One from the pod's spec is kept; one that only the image sets is replaced." }}
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
{{ include "nccl-exporter.metadata" (dict "root" . "clusterWide" true "annotations" (dict "kubernetes.io/description" $limit)) }}
spec:
  # If an expression fails, the pod starts without the probe. There is one patch, so it is all or nothing.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: nccl-exporter/probe, operator: In, values: [enabled, configmap]}
    objectSelector:
      matchExpressions:
        - {key: nccl-exporter/probe, operator: NotIn, values: [disabled]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  # Leave alone every pod that the patch would make invalid.
  matchConditions:
    - name: not-a-mirror-pod
      expression: '!("kubernetes.io/config.mirror" in object.metadata.?annotations.orValue({}))'
    - name: linux
      expression: object.spec.?os.name.orValue("linux") == "linux"
    - name: host-user-namespace
      expression: object.spec.?hostUsers.orValue(true) == true
    - name: names-are-free
      expression: >-
        !object.spec.?volumes.orValue([]).exists(v, v.name.startsWith("nccl-exporter-")) &&
        !object.spec.containers.exists(c,
          c.?volumeMounts.orValue([]).exists(m, m.mountPath.startsWith("/nccl-exporter")) ||
          c.?env.orValue([]).exists(e, e.name in ["NCCL_EXPORTER_POD_UID", "NCCL_EXPORTER_PROBE_DIR"]))
  variables:
    # Pod Security refuses a hostPath at these levels. A ConfigMap that is optional stops no pod.
    - name: fromHost
      expression: >-
        namespaceObject.metadata.labels["nccl-exporter/probe"] == "enabled" &&
        namespaceObject.metadata.labels[?"pod-security.kubernetes.io/enforce"].orValue("privileged") == "privileged"
    - name: sharesFolder
      expression: {{ if $minimal }}variables.fromHost{{ else }}"false"{{ end }}
    - name: targets
      expression: >-
        object.spec.containers.transformList(i, c,
          object.metadata.?labels[?"nccl-exporter/probe"].orValue("") == "enabled" ||
          c.?resources.?limits.orValue({}).exists(name, name.startsWith("nvidia.com/")) ||
          size(c.?resources.?claims.orValue([])) > 0,
          i)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # The kubelet expands $(PYTHONPATH) from envFrom and earlier entries, and the last entry of a name wins.
        expression: >-
          size(variables.targets) == 0 ? [] :
          (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}]) +
          [JSONPatch{op: "add", path: "/spec/volumes/-", value: variables.fromHost ?
            {"name": dyn("nccl-exporter-probe"), "hostPath": dyn({"path": {{ quote .Values.probe.hostPath }}, "type": "DirectoryOrCreate"})} :
            {"name": dyn("nccl-exporter-probe"), "configMap": dyn({"name": dyn("nccl-exporter-probe"), "optional": dyn(true)})}}] +
          variables.targets.filter(i, !has(object.spec.containers[i].volumeMounts)).map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts", value: []}) +
          variables.targets.map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts/-", value:
              {"name": dyn("nccl-exporter-probe"), "mountPath": dyn("/nccl-exporter/probe"), "readOnly": dyn(true)}}) +
          variables.targets.filter(i, !has(object.spec.containers[i].env)).map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env", value: []}) +
          variables.targets.map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env/-", value: {"name": "PYTHONPATH", "value":
              has(object.spec.containers[i].envFrom) || object.spec.containers[i].?env.orValue([]).exists(e, e.name == "PYTHONPATH") ?
              "/nccl-exporter/probe:$(PYTHONPATH)" : "/nccl-exporter/probe"}}) +
          {{- if .Values.probe.admissionPolicy.timing }}
          variables.targets.filter(i, !object.spec.containers[i].?env.orValue([]).exists(e, e.name == "NCCL_EXPORTER_TIMING")).map(i,
            JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env/-", value: {"name": "NCCL_EXPORTER_TIMING", "value": "1"}}) +
          {{- end }}
          (!variables.sharesFolder ? [] :
            [JSONPatch{op: "add", path: "/spec/volumes/-", value:
              {"name": dyn("nccl-exporter-ranks"), "hostPath": dyn({"path": {{ include "nccl-exporter.ranksFolder" . | quote }}, "type": "DirectoryOrCreate"})}}] +
            variables.targets.map(i,
              JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts/-", value:
                {"name": "nccl-exporter-ranks", "mountPath": "/nccl-exporter/ranks", "subPathExpr": "$(NCCL_EXPORTER_POD_UID)"}}) +
            variables.targets.map(i,
              JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env/-", value:
                {"name": dyn("NCCL_EXPORTER_POD_UID"), "valueFrom": dyn({"fieldRef": {"fieldPath": "metadata.uid"}})}}) +
            variables.targets.map(i,
              JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env/-", value:
                {"name": "NCCL_EXPORTER_PROBE_DIR", "value": "/nccl-exporter/ranks"}}))
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
{{ include "nccl-exporter.metadata" (dict "root" . "clusterWide" true) }}
spec:
  policyName: {{ include "nccl-exporter.fullname" . | quote }}
{{- end }}
