# Switches the probe on in one pod, for the standard and full profiles. Merge it into the job's pod template.
spec:
  containers:
    - name: trainer  # the container that runs the ranks
      env:
        # This REPLACES a PYTHONPATH that the image sets. If it sets one, append it: /nccl-exporter/probe:/its/path
        - {name: PYTHONPATH, value: /nccl-exporter/probe}
      volumeMounts:
        - {name: nccl-exporter-probe, mountPath: /nccl-exporter/probe, readOnly: true}
  volumes:
    # On a node with no exporter the folder is empty, and the job runs without the probe.
    - name: nccl-exporter-probe
      hostPath: {path: /var/lib/nccl-exporter/probe, type: DirectoryOrCreate}
