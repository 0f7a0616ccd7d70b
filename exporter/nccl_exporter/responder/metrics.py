"""The responder's own metrics."""

import collections
from collections.abc import Iterable
from sqlite3 import Connection

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from nccl_exporter import __version__
from nccl_exporter.outputs.metrics.base import Metric
from nccl_exporter.responder.records import Action, Incident, Result
from nccl_exporter.responder.store import incidents, journal, retention, search

OFFENCES_KEPT_FOR = 7 * 86400  # After a hardware fault, a node is far likelier to have another within a week.
_MOST_OFFENDERS = 500


class Counters:
    def __init__(self, actions: Iterable[Action] = ()) -> None:
        self.registry = CollectorRegistry()
        self.declared: list[Metric] = []
        ProcessCollector(registry=self.registry)
        self._gauge("build_info", "The responder's version.", "version").labels(__version__).set(1)
        self.webhooks = self._counter("webhooks", "Deliveries, by what became of them.", "result")
        self.actions = self._counter("actions", "Actions and refusals.", "action", "result")
        self.errors = self._counter("errors", "Questions to a scheduler that failed, and faults of its own.", "kind")
        self._idle = self._counter(
            "idle_gpu_seconds",
            "GPU time lost, by the whole job's cause as it was then known.",
            "training_namespace",
            "cause",
        )
        self._open = self._gauge("open_incidents", "Incidents that are not over.")
        self._size = self._gauge("storage_bytes", "The size of the database.")
        self.storage_failing = self._gauge("storage_failing", "1 if the last write to the database failed.")
        self._nodes = self._gauge("node_suspected_jobs", "Different jobs that named the node in 7 days.", "node")
        self._gpus = self._gauge("gpu_suspected_jobs", "Different jobs that named the GPU in 7 days.", "node", "uuid")
        self._spent = self._gauge(
            "budget_spent", "1 while nothing more is done for a job, or, with no job, for the cluster.", "scheduler_job"
        )
        # An increase shows only in a series that was there before.
        for result in ("recorded", "ignored", "unknown_job", "retry", "malformed", "unauthorized"):
            self.webhooks.labels(result)
        for kind in ("scheduler", "internal"):
            self.errors.labels(kind)
        for action in actions:
            for result in (Result.DONE, Result.FAILED, Result.REFUSED, Result.DRY_RUN):
                self.actions.labels(action, result)

    def count_idle(self, incident: Incident, before: Incident | None) -> None:
        more = incident.idle_gpu_hours - (before.idle_gpu_hours if before else 0)
        self._idle.labels(incident.training_namespace, incident.cause).inc(max(more, 0) * 3600)

    def read(self, db: Connection, budget: journal.Budget, now: float) -> None:
        self._open.set(len(incidents.open_jobs(db)))
        self._size.set(retention.size_bytes(db))
        week = search.Choice(since=now - OFFENCES_KEPT_FOR)
        for gauge in (self._nodes, self._gpus, self._spent):
            gauge.clear()
        for each in search.offenders(db, "node", week, _MOST_OFFENDERS, by_jobs=True):
            self._nodes.labels(each.name).set(each.jobs)
        for each in search.offenders(db, "gpu", week, _MOST_OFFENDERS, by_jobs=True):
            self._gpus.labels(each.node, each.name).set(each.jobs)
        spent = journal.acted_on(db, now)
        self._spent.labels("").set(len(spent) >= budget.cluster)
        for job, count in collections.Counter(spent.values()).items():
            self._spent.labels(job).set(count >= budget.job)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        self.declared.append(Metric(f"nccl_responder_{name}_total", labels, meaning))
        return Counter(f"nccl_responder_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        self.declared.append(Metric(f"nccl_responder_{name}", labels, meaning))
        return Gauge(f"nccl_responder_{name}", meaning, labels, registry=self.registry)
