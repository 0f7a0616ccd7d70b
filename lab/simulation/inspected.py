"""Simulated jobs as `inspect` sees them."""

import msgspec

from nccl_exporter.inspection.formats import NodeEvidence
from nccl_exporter.inspection.survey import jobs_of


def answers(nodes):
    """Through JSON, as they travel."""
    return [msgspec.json.decode(node.evidence(), type=NodeEvidence) for node in nodes]


def whole(job, nodes=None, unseen=()):
    [found] = jobs_of(answers(job.nodes if nodes is None else nodes), unseen, job.now)
    return found
