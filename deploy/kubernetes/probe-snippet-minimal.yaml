# Switches the probe on in one pod, for the minimal profile. Merge it into the job's pod template.
spec:
  containers:
    - name: trainer  # the container that runs the ranks
      env:
        # This REPLACES a PYTHONPATH that the image sets. If it sets one, append it: /nccl-exporter/probe:/its/path
        - {name: PYTHONPATH, value: /nccl-exporter/probe}
        - {name: NCCL_EXPORTER_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: NCCL_EXPORTER_PROBE_DIR, value: /nccl-exporter/ranks}
      volumeMounts:
        - {name: nccl-exporter-probe, mountPath: /nccl-exporter/probe, readOnly: true}
        # The sub-folder's name tells the exporter whose records these are.
        - {name: nccl-exporter-ranks, mountPath: /nccl-exporter/ranks, subPathExpr: $(NCCL_EXPORTER_POD_UID)}
  volumes:
    - name: nccl-exporter-probe
      hostPath: {path: /var/lib/nccl-exporter/probe, type: DirectoryOrCreate}
    - name: nccl-exporter-ranks
      hostPath: {path: /run/nccl-exporter/ranks, type: DirectoryOrCreate}
