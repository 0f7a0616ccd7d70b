"""Decides how a job is, why, and who is to blame. The Prometheus rules in rules/ are its one mirror.

    evidence = JobEvidence.join(from_one_node, from_another)
    verdict = judge(evidence)

`judge` is a pure function. It does not know whether its evidence came from live ranks, recorder dumps or logs, from
one node or from all. A source says what it saw, and how surely; this package says what follows from that.

The idea
--------
A collective ends only when every member of its group has joined it. So when one rank stops, its peers wait for it,
their peers wait for them, and within a step the whole job waits. Everything that can be seen is then about victims:
they are the ranks at 100% GPU use, the ranks that time out, and often the ranks with the lowest numbers, since a
rank that waits in one group falls behind in every other.

The culprit is where the chain of waiting ends: a rank that others wait for, and that waits for nobody. Both halves
need positive evidence. "It is not known to wait" is not "it is known not to wait", and most of the code here keeps
those apart. If every rank waits, the chain has no end. What is left is to compare what they wait in, how far their
GPUs got, and what their hardware did as the stall began.

What a source can say of a rank that shows no wait
--------------------------------------------------
Each `Sign` is weaker than the last, and needs more from the rest of the job before the rank is named.

    HALTED     it is known not to wait           named if it has not done what another rank waits for
    IDLE       some of its waits are invisible   the same, but only if every other rank is in sight and waits
    COMPUTING  nothing pending, its GPU works    likewise: it may evaluate, or wait where no recorder sees
    LATE       it has yet to join the job        named if every other rank is in sight and waits to begin
    ANSWERED   it logged that it was idle        named if it is behind, and such ranks are few beside the waiters
    FINISHED   its program reached its end       named if such ranks are few
    SILENT     it logged no timeout              named if such ranks are few

`EXCUSED` cancels them all: a rank that was already waiting when it stopped, timed out or died is a victim, however
it looks now.

A rank that only seems to wait
------------------------------
A host enqueues collectives long before its GPU runs them, so a rank whose GPU has hung looks like its victims. Two
things give it away. With timing on, it alone has `UNSTARTED` work while all the others' has `STARTED`. Or its peers
have completed collectives that it still holds, which they could not have done without it: its view has stopped.

Doubt
-----
Naming an innocent rank is worse than naming none, so every rule must hold whatever the unseen ranks are doing. That
is why one node can use the same function as the whole job: less evidence gives fewer names, not other names.
docs/who-is-named.md lists what follows from that.

The order
---------
`kinds.py` lists the rules from the surest to the weakest, and the first that names anybody decides. A failure with
a cause of its own, such as running out of memory, explains the waiting that follows it, and comes before them all.

A job that stands still may be healthy: `excuses.py` says when it is only paused.

`causes.py` weighs one cause of failure against another, `failures.py` applies that to the nodes of a live job, and
`whose_fault.py` tells the job's fault from the infrastructure's. docs/architecture.md says how to add a kind of hang.
"""

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign
from nccl_exporter.blame.judge import judge
from nccl_exporter.blame.kinds import Kind
from nccl_exporter.blame.verdict import Status, Verdict

__all__ = ["JobEvidence", "Kind", "RankEvidence", "Sign", "Status", "Verdict", "judge"]
