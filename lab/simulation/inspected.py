"""Simulated jobs as `inspect` sees them."""

from msgspec.structs import replace

from nccl_exporter.inspection.clocks import Timed, on_one_clock
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.wire import decode_node


def answers(nodes):
    """Through JSON, as they travel."""
    return [decode_node(node.evidence()) for node in nodes]


def whole(job, nodes=None, unseen=()):
    timed = [Timed(answer, job.now, job.now) for answer in answers(job.nodes if nodes is None else nodes)]
    [found] = jobs_of(on_one_clock(timed), unseen, job.now)
    return found


def with_ranks(bundle, change):
    def changed(job):
        return replace(job, evidence=replace(job.evidence, ranks=tuple(map(change, job.evidence.ranks))))

    return replace(bundle, nodes=tuple(replace(node, jobs=tuple(map(changed, node.jobs))) for node in bundle.nodes))
