"""A node's evidence as JSON, version 1, which gives each rank in two parts: what is judged, and its details."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from nccl_exporter import limits
from nccl_exporter.blame import RankEvidence, Sign
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.formats import Bundle, JobOnNode, NodeEvidence, SharedStack, shared_stacks
from nccl_exporter.inspection.pace_wire import paces_as_sent, paces_from
from nccl_exporter.text import name_ranks, printable

_Fields = dict[str, Any]

# Only what is listed here leaves the node.
_OF_JOB = (
    *("world_size", "size_is_sure", "mixes_worlds", "group_sizes"),
    *("stray_waits", "accusations", "breakdowns", "watched_since", "failure"),
)
_JUDGED = ("rank", "node", "signs", "positions", "waits", "held", "exit", "quiet_since", "gpu_uuid")
_DETAILS = (
    *("rank", "state", "started", "last_progress", "line", "pid", "pod", "allocation", "communication_share"),
    *("hides_starts", "has_hardware_trouble", "is_clear_of_driver"),
)
# Most ranks have few of these, so they are sent only where they are set.
_IF_SET = (
    *("rejoined", "never_joined", "first_progress", "stood_still", "timeout"),
    *("in_debugger", "awaits_input", "waits_to_be_fed", "longest_wait", "grace"),
)
_OF_STACK = ("frames", "worker_frames", "thread_frames")
_OF_FAILURE = ("cause", "at", "timed_out_at", "timed_out_ranks", "waited", "suspects", "is_symptom")
_SIGNS, _STATES, _CAUSES = frozenset(Sign), frozenset(RankState), frozenset(Cause)


def encode_node(node: NodeEvidence, more_jobs: Iterable[msgspec.Raw] = ()) -> bytes:
    jobs = [*map(encode_job, node.jobs), *more_jobs]
    return msgspec.json.encode(asdict(node) | {"jobs": jobs}, order="deterministic")


def encode_job(job: JobOnNode) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(_as_sent(job), order="deterministic"))


def encode_bundle(bundle: Bundle) -> bytes:
    return msgspec.json.encode(asdict(bundle) | {"nodes": [msgspec.Raw(encode_node(n)) for n in bundle.nodes]}) + b"\n"


def decode_node(text: bytes | bytearray | msgspec.Raw) -> NodeEvidence:
    """Raises ValueError or msgspec's errors. A rank with a state or sign from a later release is left out of sight."""
    node = msgspec.json.decode(text, type=_Fields)
    try:
        unknown = [rank for job in node["jobs"] for rank in _put_together(job, node["node"])]
        if unknown:
            note = f"this release does not know the state of {name_ranks(unknown)}; upgrade this nccl-exporter"
            node["blind_spots"] = [*node.get("blind_spots", ()), note]
    except (LookupError, TypeError, AttributeError) as error:
        raise msgspec.ValidationError(f"a node's evidence is not whole: {error!r}") from None
    return msgspec.convert(node, NodeEvidence)


def decode_bundle_json(text: memoryview) -> Bundle:
    """Node by node, since a large job would take much memory as plain dictionaries."""
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    nodes = map(decode_node, msgspec.json.decode(fields.pop("nodes", b"null"), type=list[msgspec.Raw]))
    return msgspec.convert({key: msgspec.json.decode(raw) for key, raw in fields.items()} | {"nodes": [*nodes]}, Bundle)


def picked(value: object, keys: tuple[str, ...]) -> _Fields:
    return {key: getattr(value, key) for key in keys}


def _kept(fields: _Fields, keys: tuple[str, ...]) -> _Fields:
    return {key: fields[key] for key in keys if key in fields}


def _as_sent(job: JobOnNode) -> _Fields:
    evidence = job.evidence
    return asdict(job) | {
        "evidence": picked(evidence, _OF_JOB) | {"ranks": [picked(rank, _JUDGED) for rank in evidence.ranks]},
        "ranks": [_details(rank) for rank in evidence.ranks],
        "stacks": [
            replace(stack, **{key: _shortened(getattr(stack, key)) for key in _OF_STACK})
            for stack in shared_stacks(evidence.ranks)[: limits.STACKS_PER_JOB]
        ],
        "failure": next((picked(failure, _OF_FAILURE) for failure in evidence.failures), None),
        "pace": paces_as_sent(evidence.ranks),
        "stepped_at": max(evidence.stepped_at.values(), default=None),
    }


def _details(rank: RankEvidence) -> _Fields:
    return picked(rank, _DETAILS) | {key: value for key, value in picked(rank, _IF_SET).items() if value}


def _shortened(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(Frame(printable(each.file[-200:]), printable(each.function, 100), each.line) for each in frames[:128])


def _put_together(job: _Fields, node: str) -> set[int]:
    """Undoes `_as_sent`, in place. Returns the ranks that it left out."""
    ranks, unknown = [], set()
    stacks = msgspec.convert(job.get("stacks", ()), list[SharedStack])
    frames = {rank: picked(stack, _OF_STACK) for stack in stacks for rank in stack.ranks}
    paces = paces_from(job.get("pace"))
    for judged, details in zip(job["evidence"].get("ranks", ()), job.get("ranks", ()), strict=True):
        if judged["rank"] != details["rank"]:
            raise ValueError("its ranks are not those of its evidence")
        if details["state"] in _STATES and _SIGNS.issuperset(judged.get("signs", ())):
            rank = msgspec.convert(_kept(judged, _JUDGED) | _kept(details, _DETAILS + _IF_SET), RankEvidence)
            # Ranks share their frames, with no copy.
            ranks.append(replace(rank, pace=paces.get(rank.rank), **frames.get(rank.rank, {})))
        else:
            unknown.add(judged["rank"])
    failure = job.get("failure")
    if failure and failure["cause"] not in _CAUSES:
        failure |= {"cause": Cause.UNKNOWN, "suspects": ()}
    job["evidence"] = _kept(job["evidence"], _OF_JOB) | {
        "ranks": ranks,
        "failures": [failure | {"node": node}] if failure else [],
        "stepped_at": {} if job.get("stepped_at") is None else {node: job["stepped_at"]},
        "is_blind": bool(job.get("blindness")),
    }
    return unknown
