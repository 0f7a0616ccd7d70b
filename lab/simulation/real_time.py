"""Simulated jobs that keep pace with the clock, and whose nodes serve /metrics and /evidence as daemons do."""

import time

from lab.simulation.served import response, served

_LONGEST_TICK = 3


def _daemon_of(job, node):
    async def answer(request, writer):
        # A job moves only when it is looked at, so that a hundred fit on a busy machine.
        while (tick := min(int(time.time() - job.now), _LONGEST_TICK)) > 0:
            job.run(tick, tick=tick)
        body = node.scrape().encode() if request.path == "/metrics" else node.evidence(*request.query.get("job", ()))
        writer.write(response(body) if node.reachable else b"")

    return answer


def in_real_time(jobs):
    """Make the jobs with a `start` that brings them to about the present. The context gives the nodes' addresses."""
    return served([_daemon_of(job, node) for job in jobs for node in job.nodes])
