"""Generates the rule files in `deploy/prometheus/`. Run `python -m rules` after a change.

The rules join what each node exports into one verdict for each job. They are the one declared mirror of
`nccl_exporter.blame.judge`: they name its suspects or nobody.

`files.py` puts the rules in order. A rule reads only the ones before it in its group, so a stall passes through:

    clocks.py     how far each node's clock is off
    attempts.py   which nodes hold the job's current attempt, and who is out of sight
    waiters.py    who waits, and since when
    halted.py, calls.py, alone.py, hardware.py   the kinds of hang, as in the files of those names in blame/
    suspects.py   which kind decides, and for how long it must hold
    excuses.py    which waits are no hang
    page.py       when to page, and whose fault it looks like
    page_text.py  what the page says
    failures.py   the root cause among what the nodes logged, by the table in blame/causes.py
    timeouts.py   the page for a timeout that was logged

PromQL is written in f-strings, so a selector's braces are doubled. Go templates are plain strings.
"""
