"""The checks. Each returns what it found, or raises `Failed` or `Skipped` with the reason."""

import math
import statistics
import time
from collections.abc import Callable

from nccl_exporter.selftest.bench import Bench, Failed, Joined, Skipped
from nccl_exporter.selftest.daemon import Scrape
from nccl_exporter.selftest.jobs import SCRIPT, Job
from nccl_probe.probe_parts.settings import OVERLAP_NOTE, timing_costs_overlap

_SHORT_TIMEOUT, _USUAL_TIMEOUT = 8, 600
_TURNS, _STEPS_A_TURN = 20, 20
_MOST_SLOWDOWN = 0.05
# A verdict must stand for this long, since a wrong name could come a moment after the right one.
_VERDICT_LASTS = 2.0


def _culprit(job: Job) -> int:
    return min(1, job.size - 1)


def _needs_two_ranks(job: Job) -> None:
    if job.size < 2:
        raise Skipped("it takes two ranks, and there is one GPU")


def _needs_timing(bench: Bench) -> None:
    if bench.machine.gpus and timing_costs_overlap():
        raise Skipped(OVERLAP_NOTE)


def _expect_verdict(bench: Bench, job: Job, causes: tuple[str, ...], suspects: list[int]) -> Scrape:
    def objection(scrape: Scrape) -> str | None:
        named = sorted(map(int, scrape.by("rank", "nccl_stall_suspect_info")))
        if innocents := set(named) - set(suspects):
            raise Failed(f"rank {min(innocents)} was named, and is innocent")
        cause = next(iter(scrape.by("cause", "nccl_stall_cause_info")), None)
        if cause is None:
            return "no stall was seen"
        is_right = cause in causes and named == suspects
        return None if is_right else f"the verdict was {cause} with suspects {named}, not {causes[0]} with {suspects}"

    bench.expect(job, objection)
    time.sleep(_VERDICT_LASTS)
    return bench.expect(job, objection)


def _own_line(frames: dict[str, float], function: str) -> str:
    line = next(iter(frames), "")
    if not (line.startswith(SCRIPT) and line.endswith(function)):
        raise Failed(f"the rank was named, but its line was given as {line or 'nothing'}, and it is in {function}")
    return line


def sequence_numbers(bench: Bench, joined: Joined) -> str:
    job = joined.job
    bench.ask(job, "add_group", _USUAL_TIMEOUT)
    counts = bench.ask(job, "mixed_steps", 150)

    def objection(scrape: Scrape) -> str | None:
        for rank, own in enumerate(counts):
            exported = scrape.by("group", "nccl_last_completed_seqnum", rank=str(rank))
            numbers = [int(number) for _, number in sorted(exported.items(), key=lambda group: group[0] != "0")]
            if numbers != [own["world"], own["second"]]:
                return f"rank {rank} completed {list(own.values())} collectives, and the daemon gives {numbers}"
        return None

    bench.expect(job, objection)
    return f"every rank shows {counts[0]['world']} and {counts[0]['second']} for its two groups, as the job counted"


def nvml_view(bench: Bench, joined: Joined) -> str:
    if not bench.machine.gpus:
        raise Skipped("there is no GPU")
    nvml = next((each for each in bench.daemon.summary().collectors if each.name == "nvml"), None)
    if nvml and not nvml.up:
        raise (Failed if nvml.expected else Skipped)(f"NVML cannot be read: {nvml.detail}")
    if None in joined.gpu_uuids or "MIG" in (bench.machine.gpu_model or ""):
        raise Skipped("PyTorch does not give the GPUs' UUIDs, or they are MIG instances")

    def objection(scrape: Scrape) -> str | None:
        for rank, uuid in enumerate(joined.gpu_uuids):
            shown = list(scrape.by("uuid", "nccl_rank_info", rank=str(rank)))
            if shown != [uuid]:
                return f"rank {rank} uses {uuid}, and the daemon gives {''.join(shown) or 'no GPU'}"
            if uuid not in scrape.by("uuid", "nccl_gpu_info"):
                return f"NVML does not list {uuid}, which rank {rank} uses"
        return None

    bench.expect(joined.job, objection)
    return "each rank is matched with the GPU that it uses, and NVML reads that GPU"


def sleeping_rank(bench: Bench, joined: Joined) -> str:
    job, culprit = joined.job, _culprit(joined.job)
    _needs_two_ranks(job)
    bench.ask(job, "steps", 50)
    job.order("sleep_until_signalled", culprit, "world")
    try:
        # It is `busy` if NVML shows work on its GPU, which may be that of another container.
        scrape = _expect_verdict(bench, job, ("stuck", "busy"), [culprit])
    finally:
        job.wake(culprit)
        bench.answers(job)
    halted, computing = (scrape.by("frame", name, rank=str(culprit)) for name in ("nccl_halted_info", "nccl_sign_info"))
    return f"rank {culprit} was named, at {_own_line(halted | computing, 'sleep_until_signalled')}"


def odd_call(bench: Bench, joined: Joined) -> str:
    job, culprit = joined.job, _culprit(joined.job)
    _needs_two_ranks(job)
    bench.ask(job, "steps", 200)
    job.order("make_odd_call", culprit)
    scrape = _expect_verdict(bench, job, ("mismatch",), [culprit] if job.size > 2 else [])
    named = f"rank {culprit} was named" if job.size > 2 else "it was found; of two ranks, neither can be named"
    if not bench.machine.gpus:
        return named
    frames = scrape.by("frame", "nccl_waiting_call_group_size", rank=str(culprit))
    return f"{named}, at {_own_line(frames, 'make_odd_call')}"


def latency(bench: Bench, joined: Joined) -> str:
    _needs_timing(bench)
    job, steps = joined.job, [0.0]

    def objection(scrape: Scrape) -> str | None:
        steps.extend(bench.ask(job, "steps", 100))
        return None if scrape.total("nccl_collective_duration_seconds_count") else "no latency was exported"

    scrape = bench.expect(job, objection)
    # By the median, since the first collective also connects the ranks.
    buckets = scrape.by("le", "nccl_collective_duration_seconds_bucket")
    bounds = sorted(float(bound) for bound, count in buckets.items() if 2 * count >= buckets["+Inf"])
    below = max((bound for bound in map(float, buckets) if bound < bounds[0]), default=0)
    found = f"most collectives took under {1e3 * bounds[0]:g} ms, in steps of {1e3 * steps[-1]:.1f} ms"
    if below > max(steps) or not scrape.total("nccl_collective_duration_seconds_sum"):
        raise Failed(found)
    return found


def hung_kernel(bench: Bench, joined: Joined) -> str:
    if not bench.machine.gpus:
        raise Skipped("there is no GPU")
    _needs_timing(bench)
    job, culprit = joined.job, _culprit(joined.job)
    bench.ask(job, "steps", 50)
    job.order("hang_kernel", culprit, "world")
    if job.size > 1 and bench.backend == "nccl":
        _expect_verdict(bench, job, ("gpu_not_started",), [culprit])
        return f"rank {culprit} was named, as its GPU never reached the collective"
    _expect_verdict(bench, job, ("unknown",), [])
    why = "there is one rank" if job.size == 1 else f"{bench.backend} does not tell a hung GPU from those that wait"
    return f"the stall was seen; nobody was named, since {why}"


def watchdog_timeout(bench: Bench, joined: Joined) -> str:
    job, culprit = joined.job, _culprit(joined.job)
    bench.ask(job, "add_group", _SHORT_TIMEOUT)
    bench.expect(job, lambda scrape: None if scrape.by("rank", "nccl_rank_info") else "the ranks were not found")
    job.order("sleep_until_signalled" if job.size > 1 else "hang_kernel", culprit, "second")

    def objection(scrape: Scrape) -> str | None:
        return None if scrape.total("nccl_watchdog_timeouts_total") else "no timeout was read from the log"

    bench.expect(job, objection)
    time.sleep(_VERDICT_LASTS)
    counts = bench.daemon.scrape(job.name).by("rank", "nccl_watchdog_timeouts_total")
    if max(counts.values()) > 1 or (job.size > 1 and counts.get(str(culprit))):
        raise Failed(f"rank {culprit} held the job up, and the timeouts by rank were {counts}")
    return f"it was read from the log, once each for {sum(counts.values()):.0f} of {job.size} ranks"


def step_time(bench: Bench, joined: Joined) -> str:
    """Two jobs take short turns, so that both meet the same drift in the machine's speed."""
    probed = joined.job
    with bench.job("unprobed", ranks=1, probe=False) as (plain, _):
        turns = [[bench.ask(job, "steps", _STEPS_A_TURN)[0] for job in (probed, plain)] for _ in range(_TURNS + 2)][2:]
    bench.expect(probed, lambda scrape: None if scrape.by("group", "nccl_last_completed_seqnum") else "no probe ran")
    with_probe, without = map(statistics.fmean, zip(*turns, strict=True))
    margin = 3 * statistics.stdev(first - second for first, second in turns) / math.sqrt(len(turns)) / without
    change = with_probe / without - 1
    found = f"{1e3 * with_probe:.2f} ms with the probe, {1e3 * without:.2f} ms without: {change:+.1%} +- {margin:.1%}"
    if change - margin > _MOST_SLOWDOWN:
        raise Failed(found)
    return found


Check = Callable[[Bench, Joined], str]
