"""A responder's database as a large cluster would fill it."""

import random

from msgspec.structs import replace

from lab.simulation.inspected import whole
from lab.simulation.large_job import stalled_job
from nccl_exporter.responder.records import Action, ActionRecord, Incident, Named, Outcome, Result
from nccl_exporter.responder.store import incidents, journal

NAMESPACES = ("research", "vision", "speech", "ranking", "robotics", "evals")
LINES = ("data.py:42 in next_batch", "checkpoint.py:17 in save", "train.py:7 in log_metrics", "loader.py:310 in read")
CAUSES = {"stuck": 5, "mismatch": 4, "hardware": 2, "unresponsive": 1, "busy": 1, "unknown": 2, "cuda_oom": 1}
ENDS = (Outcome.RECOVERED, Outcome.RESTARTED, Outcome.FAILED, Outcome.CANCELLED)


def fill(db, count, now, days=6, seed=0, nodes=2048):
    """Every incident has the same small bundle. One node in three hundred is named far more often than the rest."""
    chance = random.Random(seed)
    bundle = incidents.evidence_of(whole(stalled_job(8, culprit=5))).gzipped_bundle
    for number in range(count):
        began = now - days * 86400 * (1 - number / count) - 3600
        incident, named = _incident(chance, began, max(count // 3, 1), nodes)
        incident = replace(incident, outcome=Outcome.OPEN) if number == count - 1 else incident
        stored = incidents.save(db, incident, incidents.Evidence(bundle, named))
        reason = "the job has not opted in: its comment lacks nccl-exporter/actions=enabled"
        refusal = ActionRecord(time=began + 55, action=Action.REQUEUE, target="", result=Result.REFUSED, reason=reason)
        journal.refuse(db, stored.id, refusal)


def _incident(chance, began, jobs, nodes):
    job, rank = chance.randrange(jobs), chance.randrange(64)
    node = f"gpu{chance.randrange(nodes // 300 + 1 if chance.random() < 0.2 else nodes):04d}"
    uuid = f"GPU-{random.Random(f'{node} {rank % 8}').getrandbits(32):08x}-7c1e-42d0-9b3a-5f1c08d2e6a4"
    [cause] = chance.choices(list(CAUSES), CAUSES.values())
    line = chance.choice(LINES) if chance.random() < 0.6 else f"model.py:{chance.randrange(5000)} in forward"
    named = [Named("line", line)] * (cause in ("stuck", "mismatch", "busy"))
    if cause in ("stuck", "hardware", "unresponsive"):
        named += [Named("node", node, "", cause == "hardware"), Named("gpu", uuid, node, cause == "hardware")]
    deed = {"mismatch": "made a different call", "hardware": "has a GPU that broke down", "cuda_oom": "failed first"}
    is_named = cause != "unknown"
    return Incident(
        training_namespace=NAMESPACES[job % len(NAMESPACES)],
        training_job=f"slurm-{40_000 + job}",
        scheduler_job=f"Slurm job {40_000 + job}",
        began=began,
        opened=began + 45,
        idle_until=began + chance.uniform(60, 1800),
        idle_gpus=64 << job % 4,
        outcome=chance.choice(ENDS),
        cause=cause,
        summary=f"rank {rank} on {node} {deed.get(cause, f'is {cause}')}"
        if is_named
        else "ranks wait, and none can be named",
        suspect_ranks=(rank,) * is_named,
        suspect_nodes=(node,) * is_named,
        progress="",
        certainty=7,
        exited_ranks=0,
    ), named
