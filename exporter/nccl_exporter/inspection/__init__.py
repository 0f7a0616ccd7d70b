"""A whole job, from what each of its nodes holds. Pure: `sources/remote` fetches, and `outputs/inspected` shows.

formats.py      what a node serves at /evidence, and the bundle that keeps it
wire.py         those two as JSON; pace_wire.py has the part on pace
clocks.py       corrects the times of a node whose clock is wrong
attempts.py     which nodes' evidence is of the job as it runs now
whole_job.py    joins that evidence and asks `judge` and `explain`
wait_graph.py   who waits for whom
stack_tree.py   every rank's stack as one tree
"""
