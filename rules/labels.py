"""The labels that tell one job from another."""

JOB_LABELS = ("cluster", "training_namespace", "training_job")
JOB = ", ".join(JOB_LABELS)
