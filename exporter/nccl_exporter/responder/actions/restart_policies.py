"""Whether a pod's owner starts the job again once the pod is deleted. Each check raises Refused, with what to set.

The deleted pod counts as a failure, and so does each peer that then loses it.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from nccl_exporter.responder.actions.kubernetes_api import KubernetesApi
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.sources.kubernetes.objects import ApiPod, Metadata, OwnerReference

# An exception, an abort, a kill and a SIGTERM.
_EXIT_CODES = (1, 134, 137, 143)
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"


class _ExitCodes(Struct):
    operator: str
    values: list[int]


class _PodFailureRule(Struct, rename="camel"):
    action: str
    on_exit_codes: _ExitCodes | None = None


class _PodFailurePolicy(Struct):
    rules: list[_PodFailureRule] = []


class _JobSpec(Struct, rename="camel"):
    parallelism: int = 1
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _PodFailurePolicy = field(default_factory=_PodFailurePolicy)


class _JobStatus(Struct):
    failed: int = 0


class _Job(Struct):
    metadata: Metadata
    spec: _JobSpec
    status: _JobStatus = field(default_factory=_JobStatus)


class _JobSetRule(Struct, rename="camel"):
    action: str
    on_job_failure_reasons: list[str] = []
    on_job_failure_message_patterns: list[str] = []
    target_replicated_jobs: list[str] = []


class _JobSetPolicy(Struct, rename="camel"):
    max_restarts: int = 0
    rules: list[_JobSetRule] = []


class _JobSetSpec(Struct, rename="camel"):
    failure_policy: _JobSetPolicy | None = None


class _ReplicatedJobStatus(Struct, rename="camel"):
    job_restarts_count_towards_max: list[int] = []


class _JobSetStatus(Struct, rename="camel"):
    restarts_count_towards_max: int = 0
    replicated_jobs_status: list[_ReplicatedJobStatus] = []


class _JobSet(Struct):
    metadata: Metadata
    spec: _JobSetSpec
    status: _JobSetStatus = field(default_factory=_JobSetStatus)


class _VolcanoPolicy(Struct):
    action: str = ""
    event: str = ""
    events: list[str] = []


class _VolcanoTask(Struct):
    name: str = ""
    policies: list[_VolcanoPolicy] = []


class _VolcanoSpec(Struct, rename="camel"):
    max_retry: int = 3
    policies: list[_VolcanoPolicy] = []
    tasks: list[_VolcanoTask] = []


class _VolcanoStatus(Struct, rename="camel"):
    retry_count: int = 0


class _VolcanoJob(Struct):
    spec: _VolcanoSpec
    status: _VolcanoStatus = field(default_factory=_VolcanoStatus)


async def require_restart(api: KubernetesApi, pod: ApiPod, peers: Sequence[ApiPod]) -> None:
    """`peers` are those of the job's other pods that were looked at."""
    namespace, owner = pod.metadata.namespace, _controller(pod.metadata)
    if owner is None:
        raise Refused(f"pod {pod.metadata.name} has no owner that would start it again")
    kind = owner.api_version.partition("/")[0], owner.kind
    if kind == ("batch", "Job"):
        job = await api.get_owner(_Job, namespace, owner)
        parent = _controller(job.metadata)
        if parent and parent.kind == "JobSet":
            _check_jobset(await api.get_owner(_JobSet, namespace, parent), job)
        else:
            _check_job(job, [pod, *peers])
    elif kind == ("batch.volcano.sh", "Job"):
        _check_volcano(await api.get_owner(_VolcanoJob, namespace, owner), owner.name, pod.metadata)
    elif kind != ("apps", "StatefulSet"):  # That one never gives up.
        raise Refused(f"it is not known whether {owner.kind} {owner.name} starts the job again or fails it")


def _controller(metadata: Metadata) -> OwnerReference | None:
    return next((owner for owner in metadata.owner_references if owner.controller), None)


def _check_job(job: _Job, pods: Sequence[ApiPod]) -> None:
    spec, fails = job.spec, f"Job {job.metadata.name} would fail"
    if action := _fatal_rule(spec.pod_failure_policy):
        raise Refused(f"{fails}: its podFailurePolicy has {action} for an exit code that the deletion would cause")
    if spec.backoff_limit_per_index is not None:
        counts = (pod.metadata.annotations.get(_INDEX_FAILURES, "0") for pod in pods)
        needed = 1 + max(int(count) if count.isdecimal() else 0 for count in counts)
        if spec.backoff_limit_per_index < needed:
            raise Refused(f"{fails}: it needs a backoffLimitPerIndex of at least {needed}")
    # Under restartPolicy OnFailure each restart of a container counts. A job's pods restart together.
    restarts = max(pod.status.restarts if pod.status else 0 for pod in pods)
    if spec.backoff_limit < (needed := job.status.failed + (restarts + 1) * spec.parallelism):
        raise Refused(f"{fails}: it needs a backoffLimit of at least {needed}, and has {spec.backoff_limit}")


def _fatal_rule(policy: _PodFailurePolicy) -> str | None:
    for code in _EXIT_CODES:
        actions = (
            rule.action
            for rule in policy.rules
            if (codes := rule.on_exit_codes) and (code in codes.values) == (codes.operator == "In")
        )
        if (first := next(actions, "")).startswith("Fail"):
            return first
    return None


def _check_jobset(jobset: _JobSet, job: _Job) -> None:
    fails, policy = f"JobSet {jobset.metadata.name} would fail", jobset.spec.failure_policy
    parent = _controller(jobset.metadata)
    where = "its TrainJob's runtime" if parent and parent.kind == "TrainJob" else "it"
    if policy is None:
        raise Refused(f"{fails} once its Job does: {where} needs a failurePolicy with maxRestarts")
    reasons = ["BackoffLimitExceeded"]
    if _fatal_rule(job.spec.pod_failure_policy):
        reasons.append("PodFailurePolicy")
    if job.spec.backoff_limit_per_index is not None:
        reasons += ["FailedIndexes", "MaxFailedIndexesExceeded"]
    replicated_job = job.metadata.labels.get("jobset.sigs.k8s.io/replicatedjob-name", "")
    actions = {action for reason in reasons for action in _possible_actions(policy, reason, replicated_job)}
    if "FailJobSet" in actions:
        raise Refused(f"{fails}: a rule of its failurePolicy has the action FailJobSet")
    of_jobs = (sum(each.job_restarts_count_towards_max) for each in jobset.status.replicated_jobs_status)
    used = jobset.status.restarts_count_towards_max + sum(of_jobs)
    if used >= policy.max_restarts and not all(action.endswith("AndIgnoreMaxRestarts") for action in actions):
        raise Refused(f"{fails}: {where} needs a failurePolicy.maxRestarts of at least {used + 1}")


def _possible_actions(policy: _JobSetPolicy, reason: str, replicated_job: str) -> set[str]:
    """The first rule that applies decides. Whether a pattern will match the message cannot be told."""
    actions = set()
    for rule in policy.rules:
        is_for_reason = reason in (rule.on_job_failure_reasons or [reason])
        if is_for_reason and replicated_job in (rule.target_replicated_jobs or [replicated_job]):
            actions.add(rule.action)
            if not rule.on_job_failure_message_patterns:
                return actions
    return actions | {"RestartJobSet"}


def _check_volcano(job: _VolcanoJob, name: str, pod: Metadata) -> None:
    task = pod.annotations.get("volcano.sh/task-spec")
    policies = [
        *(policy for each in job.spec.tasks if each.name == task for policy in each.policies),
        *job.spec.policies,
    ]
    actions = (each.action for each in policies if {"PodEvicted", "*"} & {each.event, *each.events})
    if next(actions, None) != "RestartJob":
        raise Refused(f"Volcano job {name} would not start again: it needs the policy PodEvicted with RestartJob")
    # Volcano counts this restart first, and fails a job whose count has reached the limit.
    if job.spec.max_retry < (needed := job.status.retry_count + 2):
        raise Refused(f"Volcano job {name} would fail: it needs a maxRetry of at least {needed}")
