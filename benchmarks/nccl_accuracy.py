"""The NCCL half of `make bench-accuracy`: random hangs on two nodes of the stand-in, scored by their pages."""

import itertools
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import percentile, progress, show
from lab import hangs

COLUMNS = ("Hang", "Runs", "Exact", "Nobody", "Innocent", "In time", "Median s", "Slowest s")


def draw(count, names, chance):
    """Every kind equally often. The healthy look-alikes come on top, once each."""
    kinds = names or chance.sample(list(hangs.HANGS), len(hangs.HANGS))
    return [*itertools.islice(itertools.cycle(kinds), count), *(() if names else hangs.LOOK_ALIKES)]


def score(title, outcomes):
    seconds = [outcome.seconds for outcome in outcomes if outcome.seconds is not None]
    return (
        title,
        len(outcomes),
        sum(outcome.is_exact for outcome in outcomes),
        sum(not outcome.annotations.get("suspect_nodes") for outcome in outcomes),
        sum(bool(outcome.innocents) for outcome in outcomes),
        sum(outcome.is_in_time for outcome in outcomes),
        *(f"{percentile(seconds, share):.0f}" if seconds else "" for share in (0.5, 1)),
    )


def measure(count, names, seed, side_by_side, each_layout=False):
    """Returns whether no innocent was named."""
    table, drawn = hangs.HANGS | hangs.LOOK_ALIKES, draw(count, names, random.Random(seed))
    if each_layout:
        table = {
            f"{name}, {layout}": table[name]._replace(layouts=(layout,))
            for name in names or hangs.HANGS
            for layout in table[name].layouts
        }
        drawn = list(table)

    def run(index):
        name, folder = drawn[index], Path(tempfile.mkdtemp())
        # A forked rank that never joins has no number that the daemon could see.
        outcome = hangs.run(table[name], folder, f"{seed} {index}", forks=bool(table[name].fault), disturbed=True)
        is_late = outcome.hang.within and not outcome.is_in_time
        if names or is_late or outcome.innocents or outcome.missing_words or not outcome.is_exact:
            print(f"{name}: {outcome._replace(hang=None)}, missing {outcome.missing_words}", flush=True)
        shutil.rmtree(folder)
        return outcome

    with ThreadPoolExecutor(side_by_side) as pool:
        outcomes = list(progress(pool.map(run, range(len(drawn))), "hangs on NCCL", len(drawn)))
    rows = []
    for row in dict.fromkeys(hang.row for hang in table.values()):
        rows.append(score(row, [outcome for outcome in outcomes if outcome.hang.row == row]))
        for name in dict.fromkeys(name for name, each in zip(drawn, outcomes, strict=True) if each.hang.row == row):
            rows.append(score(f"  {name}", [each for kind, each in zip(drawn, outcomes, strict=True) if kind == name]))
    faults = [outcome for outcome in outcomes if outcome.hang.within]
    rows.append(score("all that name someone", [outcome for outcome in faults if outcome.hang.names != "nobody"]))
    rows.append(score("all hangs", faults))
    show("Pages for hangs on the NCCL stand-in", COLUMNS, [row for row in rows if row[1]])
    return not any(outcome.innocents for outcome in outcomes)
