# A pod of your training image on a GPU node, in which docs/getting-started.md runs the selftest and a job that hangs.
apiVersion: v1
kind: Pod
metadata:
  name: nccl-trial
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 7200  # It gives its GPUs back if it is forgotten.
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  containers:
    - name: trial
      image: TRAINING_IMAGE
      command: [sleep, infinity]
      # These two let pip install beside the image's own packages.
      securityContext: {runAsUser: 0}
      env:
        - {name: PIP_BREAK_SYSTEM_PACKAGES, value: "1"}
      resources:
        limits: {nvidia.com/gpu: 2}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
  volumes:
    - name: shared-memory
      emptyDir: {medium: Memory}
