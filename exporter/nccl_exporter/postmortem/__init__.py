"""Turns a job's logs and recorder dumps into evidence, for `judge`.

failure        the latest failure in the logs, as findings     roots          which of them came first
timed_out      which collective each timeout was in            silence        which ranks should have timed out too
own_faults     whose the root cause is                         log_evidence   all of those, as evidence
dump_evidence  dumps, as evidence                              account        the verdict, with what it rests on
bundles        which saved bundle fits the logs                analysis       the verdict and the tables of `analyze`
"""
