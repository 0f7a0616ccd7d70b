"""Simulated jobs as `inspect` sees them."""

import msgspec

from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.inspection.formats import NodeEvidence
from nccl_exporter.inspection.survey import jobs_of

HOSTILE = '</script><img src=x onerror="window.hit=1">[bold]{{7*7}}\x1b[2J\u202e\n'


def running(layout=(2, 1, 4), per_node=4, **options):
    job = Job(Layout(*layout), per_node=per_node, **options)
    job.run(20)
    return job


def stalled(strike=lambda job: job.halt(5), **options):
    job = running(**options)
    strike(job)
    job.run(15)
    return job


def answers(nodes):
    """Through JSON, as they travel."""
    return [msgspec.json.decode(node.evidence(), type=NodeEvidence) for node in nodes]


def whole(job, nodes=None, unseen=()):
    [found] = jobs_of(answers(job.nodes if nodes is None else nodes), unseen, job.now)
    return found
