"""Simulated jobs as `inspect` sees them."""

from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.wire import decode_node


def answers(nodes):
    """Through JSON, as they travel."""
    return [decode_node(node.evidence()) for node in nodes]


def whole(job, nodes=None, unseen=()):
    [found] = jobs_of(answers(job.nodes if nodes is None else nodes), unseen, job.now)
    return found
