"""Puts a job's pace into sentences, for every output."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median_low

from nccl_exporter.blame import JobEvidence, RankEvidence
from nccl_exporter.events.pace import Activity, GpuFigures
from nccl_exporter.outputs.words import capitalised, describe_breakdown
from nccl_exporter.pace import Doubt, Pace, Slowness
from nccl_exporter.pace.answer import Place
from nccl_exporter.text import name_ranks, utc

# What a rank does, for one rank and for several.
_DOING = {
    Activity.DATA: ("waits for its DataLoader", "wait for their DataLoaders"),
    Activity.INPUT: ("waits for input", "wait for input"),
    Activity.FEEDING: ("waits for input that it hands on", "wait for input"),
    Activity.CHECKPOINT: ("saves checkpoints", "save checkpoints"),
    Activity.COMPILE: ("compiles", "compile"),
    Activity.EVALUATION: ("evaluates", "evaluate"),
    Activity.GC: ("collects garbage", "collect garbage"),
    Activity.COMMUNICATION: ("communicates", "communicate"),
}
_TO_TRY = {
    Activity.DATA: "Give the DataLoader more workers, and check the storage that it reads.",
    Activity.INPUT: "Look at whatever produces that input.",
    Activity.FEEDING: "Look at whatever produces that input.",
    Activity.CHECKPOINT: "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
    Activity.COMPILE: "Run with TORCH_LOGS=recompiles to see what keeps being compiled.",
    Activity.EVALUATION: "Evaluate less often, or share the evaluation among the ranks.",
    Activity.GC: "Call gc.disable(), and gc.collect() on every rank at the same step.",
    Activity.COMMUNICATION: "Check the network for congestion, and for a port that runs slower or counts errors.",
}
_DOUBTS = {
    Doubt.NOT_MEASURED: "Its pace is not measured. That takes this release's probe, and the daemon's token.",
    Doubt.TOO_EARLY: "Its pace is not known yet. That takes half a minute of training, and a few steps.",
    Doubt.OUT_OF_SIGHT: "The cause is not known, as some ranks are out of sight or have no probe.",
    Doubt.NO_TIMING: (
        "No host is late, so a GPU or the network is slower. Without timing, a slow GPU cannot be told from those "
        "that wait for it: start the job with `nccl-exporter run --timing`."
    ),
    Doubt.NO_STEPS: (
        "Every rank waits longer for the others. Too few single steps were measured to tell a slower network from "
        "ranks that are late in turn."
    ),
    Doubt.MIXED: "No one cause makes up most of the loss. `--format html` compares the profiles with their past.",
}
_NO_ONE_LINE = "the job's own code"
_NODES_SHOWN, _MUCH_DATA = 3, 0.1


def headline(pace: Pace) -> str:
    """Of a job that is slow. It begins a sentence."""
    longer, now, past = f"{pace.slowdown - 1:.0%}", pace.step_seconds or 0, pace.past_step_seconds
    what = f"steps take {longer} longer" if pace.sees_steps else f"collectives are {longer} further apart"
    if past is None:
        return f"{what} than they could ({now:.3g} s against {now / pace.slowdown:.3g} s)"
    return f"{what} since {utc(pace.since or 0)[11:16]} UTC ({past:.3g} s to {now:.3g} s)"


def sentences(pace: Pace, job: JobEvidence) -> Iterator[str]:
    """All but the headline."""
    if pace.doubt:
        yield _DOUBTS[pace.doubt]
    elif pace.is_slow:
        yield f"{reason(pace, job, with_figures=True)}."
    elif pace.step_seconds:
        what = "A step takes" if pace.sees_steps else "There is a collective every"
        compared = "It is as quick as it has been, and no" if pace.lasting_slowdown else "No"
        yield f"{what} {pace.step_seconds:.3g} s. {compared} rank is seen to hold the others up."
        if pace.spared or pace.data_share >= _MUCH_DATA:
            yield f"Its ranks wait for data {pace.data_share:.0%} of the time. {_TO_TRY[Activity.DATA]}"
        if not pace.sees_gpus:
            yield "Without timing, a GPU that has always been slow would not be seen."
    if pace.place and pace.place.worker_line:
        yield f"The worker is in {pace.place.worker_line}."
    if pace.latencies:
        before, now = (f"{seconds * 1e3:,.{int(seconds < 0.01)}f} ms" for seconds in pace.latencies)
        yield f"A collective takes {now} on average, against {before} before."
    if pace.is_slow:
        yield from _hardware(pace, job)
    if pace.is_slow and not pace.doubt:
        yield f"First to try: {_to_try(pace)}"
    if pace.step_seconds and not pace.sees_steps:
        yield "No optimizer is seen to step, so the pace is that of the job's collectives."


def reason(pace: Pace, job: JobEvidence, *, with_figures: bool = False) -> str:
    """Without figures it seldom changes, and so can be a label."""
    place, is_one = pace.place, len(pace.ranks) == 1

    def does(place: Place, is_one: bool) -> str:
        return doing(place, is_one=is_one, figures=_figures(place, pace, is_one) if with_figures else "")

    if pace.cause is Slowness.TURNS:
        who = "A different rank is late in each step"
        if place is None or (place.activity is Activity.OTHER and not place.line):
            return f"{who}, as with uneven batches or sequence lengths"
        return f"{who}: they {does(place, False)}"
    if pace.cause is Slowness.ALL:
        if place and place.activity is Activity.FEEDING:
            return f"The job's input comes more slowly: a rank {does(place, True)}"
        what = f"they {does(place, False)}" if place else "their GPUs take longer"
        return f"Every rank is slower than it was: {what}"
    who = f"{name_ranks(pace.ranks)} on {_nodes(job.select(pace.ranks))}"
    if pace.cause is Slowness.STAGE:
        more = f", with {pace.heavier:.0%} more work than the usual stage" if with_figures else ""
        who = f"Pipeline stage {pace.stage} ({who}) sets the pace{more}"
    else:
        who = f"{capitalised(who)} {'holds' if is_one else 'hold'} the others up"
    if place:
        return f"{who}: {'it' if is_one else 'they'} {does(place, is_one)}"
    if pace.cause is Slowness.STAGE:
        return who
    longer = f"{pace.heavier:.0%} longer" if with_figures else "longer"
    return f"{who}: {'its own work takes' if is_one else 'their own work takes'} {longer}, at no line in particular"


def doing(place: Place, *, is_one: bool, figures: str = "") -> str:
    """It follows "it" or "they"."""
    if place.activity in _DOING:
        text = _DOING[place.activity][not is_one]
        where = f", at {place.line}" if place.line else ""
        if place.worker_line:
            where = "" if figures else f", whose worker is in {place.worker_line}"
    else:
        text, where = f"{'is' if is_one else 'are'} in {place.line or _NO_ONE_LINE}", ""
    return text + figures + where


def _figures(place: Place, pace: Pace, is_one: bool) -> str:
    share = f" {place.share:.0%} of the time"
    if place.is_against_peers:
        return f"{share}, against {place.usual_share:.0%} for {'its' if is_one else 'their'} peers"
    if pace.past_step_seconds is None:
        return share
    # The share of something that already filled the step can hardly grow.
    if place.usual_share > place.share / 2:
        return f"{share}, and for {place.share * pace.slowdown / place.usual_share - 1:.0%} longer than before"
    return f"{share}, against {place.usual_share:.0%} before"


def _nodes(ranks: Sequence[RankEvidence]) -> str:
    nodes = list(dict.fromkeys(rank.node for rank in ranks))
    return ", ".join(nodes) if len(nodes) <= _NODES_SHOWN else f"{len(nodes):,} nodes"


def _may_be_the_gpu(pace: Pace) -> bool:
    return pace.place is None or pace.place.activity is Activity.CALL


def _to_try(pace: Pace) -> str:
    if pace.place and pace.place.activity in _TO_TRY:
        text = _TO_TRY[pace.place.activity]
    elif pace.cause is Slowness.STAGE:
        text = "Move some layers from that stage to a lighter one."
    elif pace.cause is Slowness.TURNS:
        text = "Give the ranks equal work in each step, for example by packing or bucketing sequences by length."
    elif pace.cause is Slowness.ALL:
        text = "Find what changed then, such as the batch size, the sequence length or the logging."
    elif _may_be_the_gpu(pace):
        text = "Check that GPU's cooling and power, and whether it is shared. If it stays slow, replace the node."
    else:
        text = "See whether that line has more to do there, or the node's CPUs are busy with something else."
    return text[0].lower() + text[1:]


def _hardware(pace: Pace, job: JobEvidence) -> Iterator[str]:
    if pace.cause is Slowness.RANK and _may_be_the_gpu(pace):
        peers = [rank.pace.gpu for rank in job.select(pace.peers) if rank.pace and rank.pace.gpu]
        for rank in job.select(pace.ranks)[:_NODES_SHOWN]:
            if rank.pace and rank.pace.gpu:
                yield f"The GPU of rank {rank.rank}: {', '.join(_compared(rank.pace.gpu, peers))}."
    elif pace.doubt is Doubt.NO_TIMING or (pace.cause is Slowness.ALL and pace.place is None):
        throttled = [rank.rank for rank in job.ranks if rank.pace and rank.pace.gpu and rank.pace.gpu.throttled]
        if throttled:
            yield f"NVML shows throttling on {name_ranks(throttled)}, which may or may not be the cause."
    if pace.doubt is Doubt.NO_TIMING or (pace.place and pace.place.activity is Activity.COMMUNICATION):
        events = [(node, each) for node, found in job.breakdowns.items() for each in found]
        for node, each in [event for event in events if event[1].at > (pace.since or 0) - 60][:_NODES_SHOWN]:
            yield f"On {node}, {describe_breakdown(each)} at {utc(each.at)[11:16]} UTC."


def _compared(gpu: GpuFigures, peers: Sequence[GpuFigures]) -> Iterator[str]:
    figures: dict[str, Callable[[GpuFigures], float | None]] = {
        "{:,.0f} MHz": lambda each: each.megahertz,
        "{:.0f} C": lambda each: each.celsius,
        "PCIe x{:.0f}": lambda each: each.pcie_width,
        "{:.0f} NVLinks": lambda each: each.nvlinks_up,
    }
    for form, read in figures.items():
        if (own := read(gpu)) is not None:
            usual = [value for value in map(read, peers) if value is not None]
            yield form.format(own) + (f" (peers {form.format(median_low(usual))})" if usual else "")
    state = f"throttled by {' and '.join(gpu.throttled)}" if gpu.throttled else "not throttled"
    yield state + (f" ({sum(bool(each.throttled) for each in peers):,} of {len(peers):,} peers are)" if peers else "")
