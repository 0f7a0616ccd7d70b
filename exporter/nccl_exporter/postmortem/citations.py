"""The lines of logs and dumps that show what happened, in words."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.blame import Reason, Side, Verdict
from nccl_exporter.events.logs import Cause, Exit, Fault
from nccl_exporter.events.positions import Wait
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.parsers.secrets import without_secrets
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure, Finding
from nccl_exporter.postmortem.log_evidence import Logs
from nccl_exporter.postmortem.timed_out import first_of_each_rank
from nccl_exporter.state.episodes import Sighting
from nccl_exporter.state.timeouts import KnownTimeout
from nccl_exporter.text import name_ranks, rank_ranges

_OF_EACH_KIND = 6
_FINDINGS_KEPT = 12


class Citation(Struct, frozen=True):
    file: str
    line: int | None
    text: str

    @classmethod
    def at(cls, sighting: Sighting, text: str) -> "Citation":
        return cls(sighting.file, sighting.event.line or None, text)


def cite_verdict(verdict: Verdict, logs: Logs, dumps: Dumps) -> list[Citation]:
    """Why these ranks, or why none."""
    suspects, failure = verdict.suspects, logs.failure
    who = name_ranks(suspects)
    match verdict.reason:
        case Reason.HALTED | Reason.ALONE_HALTED:
            dumped = tuple(rank for rank in suspects if rank in dumps.ranked)
            halted = _of_each(dumps, dumped, "is in no collective, and never started the awaited one")
            return halted + _cite_behind(failure, tuple(rank for rank in suspects if rank not in dumps.ranked))
        case Reason.MISMATCH:
            return [_cite_side(side, logs, dumps) for side in verdict.sides[:_OF_EACH_KIND]]
        case Reason.CYCLE:
            text = f"{name_ranks(verdict.involved)} wait for each other, having called their groups in different orders"
            sides = [_cite_side(side, logs, dumps) for side in verdict.sides[:_OF_EACH_KIND]]
            return [replace(sides[0], text=text), *sides]
        case Reason.LEFT_BEHIND:
            return _of_each(dumps, suspects, "still holds collectives that its peers have completed; suspect its GPU")
        case Reason.GPU_NOT_STARTED:
            text = f"{who} enqueued the collective, but its GPU alone never started it; suspect an earlier kernel"
            logged = (Citation.at(known.sighting, text) for known in failure.counters if known.event.rank in suspects)
            return [next(logged, None) or Citation(dumps.ranked[suspects[0]].file, None, text)]
        case Reason.OUTVOTED:
            return [Citation.at(logs.accusers[0].sighting, f"several ranks say that {who} differs from them")]
        case Reason.ACCUSED if logs.cause is not Cause.RENDEZVOUS_FAILURE:
            return [Citation.at(logs.accusers[0].sighting, f"{logs.accusers[0].summary}: {rank_ranges(suspects)}")]
        case Reason.BEHIND:
            return _cite_behind(failure, suspects)
        case Reason.FINISHED:
            text = f"{who} reached the end of the program while others still had a collective to run"
            return [Citation.at(failure.log.done_ranks[suspects[0]], text)]
        case Reason.SILENT:
            return [Citation.at(first_of_each_rank(failure.timeouts)[0].sighting, f"{who} logged no timeout")]
    return _of_each(dumps, verdict.doubted, "is behind, but a send or receive may be holding it up")


def _cite_behind(failure: Failure, ranks: tuple[int, ...]) -> list[Citation]:
    if not ranks:
        return []
    known = next(known for known in failure.counters if known.event.rank == ranks[0])
    reached = f"collective {known.event.last_enqueued or 0} of group {known.event.group}"
    text = f"{name_ranks(ranks)} had finished {reached}, and never started the awaited one"
    return [Citation.at(known.sighting, text)]


def _of_each(dumps: Dumps, ranks: tuple[int, ...], text: str) -> list[Citation]:
    return [Citation(dumps.ranked[rank].file, None, f"rank {rank} {text}") for rank in ranks[:_OF_EACH_KIND]]


def _cite_side(side: Side, logs: Logs, dumps: Dumps) -> Citation:
    call = side.call
    text = f"{name_ranks(side.ranks)} called {call.call or 'an operation'} as collective {call.seq}"
    text += f" at {call.line}" if call.line else ""
    for rank in (*side.ranks, None):
        if sighting := logs.line_of_call.get((rank, call.group, call.seq, call.op)):
            return Citation.at(sighting, text)
    files = (dumps.ranked[rank].file for rank in side.ranks if rank in dumps.ranked)
    return Citation(next(files, None) or logs.roots[0].sighting.file, None, text)


def cite_timeouts(failure: Failure) -> Iterator[Citation]:
    alike = defaultdict(list)
    for known in first_of_each_rank(failure.timeouts):
        alike[known.event.op, known.event.seq].append(known)
    for members in sorted(alike.values(), key=len, reverse=True)[:_OF_EACH_KIND]:
        limit = members[0].event.timeout_ms
        after = f" after {limit / 1000:g} s" if limit else ""
        who = name_ranks({known.rank for known in members if known.rank is not None})
        yield Citation.at(members[0].sighting, f"{who} timed out{after} in {describe_work(members[0])}")


def describe_work(known: KnownTimeout) -> str:
    event = known.event
    name = event.op or ("a gloo operation" if event.group_rank is None else "a collective")
    return name if event.seq is None else f"{name} {event.seq}"


def cite_findings(failure: Failure, findings: list[Finding], quote: bool) -> list[Citation]:
    """With `quote`, each exception's own text is added."""
    has_better = any(finding.cause is not Cause.UNKNOWN for finding in failure.findings)
    by_summary = defaultdict(list)
    for finding in findings:
        event = finding.sighting.event
        is_noise = isinstance(event, Fault) and event.cause is Cause.UNKNOWN and has_better
        if not is_noise and (isinstance(event, Fault | Exit) or not failure.timeouts):
            by_summary[finding.summary].append(finding)
    citations = []
    for summary, alike in islice(by_summary.items(), _FINDINGS_KEPT):
        ranks = {finding.rank for finding in alike if finding.rank is not None}
        text = f"{name_ranks(ranks)}: {summary}" if ranks else summary
        event = alike[0].sighting.event
        if quote and isinstance(event, Fault) and event.message:
            text += f": {without_secrets(event.message)}"
        citations.append(Citation.at(alike[0].sighting, text))
    return citations


def cite_dumps(dumps: Dumps) -> Iterator[Citation]:
    """What their ranks wait in, and whose are missing."""
    alike: dict[Wait, list[RecorderDump]] = defaultdict(list)
    for dump, wait in dumps.waiting:
        alike[replace(wait, timeout=None, started=None, order=None, line="")].append(dump)
    for wait, waiters in sorted(alike.items(), key=lambda item: -len(item[1]))[:_OF_EACH_KIND]:
        ranks = [dump.rank for dump in waiters if dump.rank is not None]
        words = [name_ranks(ranks), "wait in" if len(ranks) > 1 else "waits in", wait.op or "operation"]
        words += [] if wait.seq is None else [str(wait.seq)]
        words += [f"({wait.shape})"] if wait.shape else []
        words += [f"with {name_ranks(wait.peers)}"] if wait.peers else []
        words += [] if wait.group is None else [f"of group {wait.group}"]
        yield Citation(waiters[0].file, None, " ".join(words))
    if dumps.waiting and dumps.missing:
        why = "a dead or frozen rank writes none, nor on nccl2 does one that was not waiting"
        text = f"no dump from this run for {name_ranks(dumps.missing)}; {why}"
        yield Citation(dumps.all[0].file, None, text)
    if dumps.waiting and (unranked := next((dump for dump in dumps.all if dump.rank is None), None)):
        yield Citation(unranked.file, None, "the file's name does not tell its rank; name it like trace_rank_3")
