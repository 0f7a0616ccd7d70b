"""Small simulated jobs, ready to be inspected."""

from lab.simulation.job import Job
from lab.simulation.schedule import Layout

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
