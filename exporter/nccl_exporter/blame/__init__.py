"""Decides who is to blame. Nothing else does, and the Prometheus rules in rules/ are its one mirror.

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

- A rank that is not in the evidence is never named, and a majority is counted against the whole group.
- One exit brings others, so only the first can be a suspect. While ranks are out of sight, or two nodes' clocks
  cannot order their exits, "first" is not known, and only an exit that no peer's death causes counts.
- Ranks of different worlds are never compared. A repeated rank or a second world size names nobody.
- Most of a job is never named. When most ranks look guilty, the few are the odd ones, or the fault is the job's.

The order
---------
`judge.py` tries the rules from the surest to the weakest, and the first that names anybody decides. A failure with
a cause of its own, such as running out of memory, explains the waiting that follows it, and comes before them all.

    halted.py       a halted rank, and which exits count
    calls.py        ranks that made different calls, or wait in a cycle
    left_behind.py  a rank that holds what its peers have completed
    alone.py        one rank that differs from all the others
    hardware.py     a port or GPU that broke down as the stall began
    hearsay.py      what ranks say of each other, and what their silence says
    faults.py       ranks that failed by themselves

`second_hand.py` stands apart. It weighs verdicts that were already reached: by each node, or live and then from logs.

To add a kind of hang: give the evidence the fact, add a rule to `judge`, mirror it in rules/, and add a drill.
"""

from nccl_exporter.blame.calls import call_orders, earliest_calls
from nccl_exporter.blame.evidence import Accusation, Charge, Exit, JobEvidence, RankEvidence, Sign, start_signs
from nccl_exporter.blame.halted import Awaited, first_exits
from nccl_exporter.blame.hardware import hardware_at_fault, timely_breakdowns, unwatched_nodes
from nccl_exporter.blame.judge import judge
from nccl_exporter.blame.left_behind import completed_by_any, uncounted
from nccl_exporter.blame.second_hand import OF_WAITING, NodesWord, Stands, evidence_of_failure, stall_or_later_failure
from nccl_exporter.blame.verdict import Reason, Side, Verdict

__all__ = [
    "OF_WAITING",
    "Accusation",
    "Awaited",
    "Charge",
    "Exit",
    "JobEvidence",
    "NodesWord",
    "RankEvidence",
    "Reason",
    "Side",
    "Sign",
    "Stands",
    "Verdict",
    "call_orders",
    "completed_by_any",
    "earliest_calls",
    "evidence_of_failure",
    "first_exits",
    "hardware_at_fault",
    "judge",
    "stall_or_later_failure",
    "start_signs",
    "timely_breakdowns",
    "uncounted",
    "unwatched_nodes",
]
