"""Why a running job is slow. Pure: evidence goes in, and a `Pace` comes out.

A rank's own time is what it spends outside communication. The others wait for whoever has most of it, so a slowdown
is explained by whose own time grew: a few ranks', one stage's, a different rank's in each step, or everyone's. A job
that has always been slow has no better past, and is compared with what it would take if nobody were late.

All times are shares of the present step. A job that has become 25% slower has lost 0.2.

    explain.py      chooses the cause                  answer.py   what it gives
    trend.py        is it slower than it was?          peers.py    which ranks do the same work
    gauges.py       the ways of measuring own time     late.py     ranks and stages that are always late
    turns.py        a different rank in each step      places.py   the activity and line that differ
    loaders.py      slow DataLoaders that another hides
"""

from nccl_exporter.pace.answer import Doubt, Pace, Slowness
from nccl_exporter.pace.explain import explain

__all__ = ["Doubt", "Pace", "Slowness", "explain"]
