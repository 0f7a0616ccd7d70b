"""Finds who is speaking from what launchers and PyTorch put before a message.

Wrappers stack in any order, so they are searched for and not peeled off. The one nearest the message wins, which
also suits a line that two ranks wrote at once.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_TORCH_RANK = re.compile(rb"\[rank(\d{1,7})\]")
_USUAL = re.compile(rb"\[rank(\d{1,7})\]:(?: |\[[EWF])")
# torchrun puts the role and the local rank before each line, and torchtitan's role is `rank`.
_MAYBE_ROLE = re.compile(rb"\[rank([0-7])\]:")
_AFTER_ROLE_ALONE = re.compile(rb"$|  what\(\)|\[rank\d{1,7}\]: |\[(?!rank)[a-z]|(?![EWIVF]\d{4} )[A-Za-z]")
_AFTER_TORCH_ALONE = re.compile(rb" (?:\w|$)|\[[EF][ \d]")
_OTHER_RANK = re.compile(
    rb"\[\d{1,5},(?:mpirank:)?(\d{1,7})(?:,[\w.-]{1,64})?\]<std(?:out|err)>"  # mpirun --tag-output, SageMaker
    rb"|\[(\d{1,7})\]<std(?:out|err)>"  # horovodrun
    rb"|\[rank: (\d{1,7})\]"  # Lightning
    rb"|\((?:VllmWorker rank=|VllmWorker TP|Worker_TP)(\d{1,4})(?:_EP\d{1,4})? pid="  # vLLM
    rb"|:\d\d(?:\.\d{1,6})? TP(\d{1,4})(?: EP\d{1,4})?\]"  # SGLang without data or pipeline parallelism
)
_TEE = re.compile(rb"\[(?:default|trainer|worker)(\d{1,3})\]:")
_SRUN_LABEL = re.compile(rb" {0,6}(\d{1,6}): ")
_GROUP = re.compile(
    rb"\[(?:PG (?:ID (?P<id>\d{1,9}) PG )?(?:GUID )?(?P<name>\w{1,64}) ?(?:\((?P<about>[^()]{0,80})\))? ?)?"
    rb"Rank ?(?P<rank>\d{1,7})\]"
)
_NEW_BACKEND = re.compile(rb"\[TC\]\[rank=(?P<rank>\d{1,7})\]\[name=(?P<name>\w{1,64})\]")


class Speaker(NamedTuple):
    rank: int | None
    local_rank: int | None
    task: int | None  # srun's label: a rank, or a node when srun starts torchrun
    by_torch: bool  # PyTorch gave the rank, as it does on every line of an uncaught exception
    by_role: bool  # this log's `[rankN]:` is torchrun's, as far as the lines so far show


class Group(NamedTuple):
    name: str | None = None
    rank: int | None = None
    is_subgroup: bool = False


@lru_cache(maxsize=256)
def speaker(head: bytes, by_role: bool) -> Speaker:
    if not by_role and (usual := _USUAL.match(head)) and b"[rank" not in head[5:] and b"what():" not in head:
        return Speaker(int(usual[1]), None, None, by_torch=True, by_role=False)
    if (outer := _MAYBE_ROLE.search(head)) and b"[rank" not in head[: outer.start()]:
        rest = head[outer.end() :]
        is_shown = rest.startswith(outer[0]) or _AFTER_ROLE_ALONE.match(rest)
        by_role = bool(is_shown or (by_role and not _AFTER_TORCH_ALONE.match(rest)))
        if by_role:
            head = b"%s[default%s]:%s" % (head[: outer.start()], outer[1], rest)
    # The C++ runtime prints these with no prefix, so a rank before them belongs to another message.
    own = max(0, head.rfind(b"what():"), head.rfind(b"terminate called"))
    ranks = _TORCH_RANK.findall(head, own if b".cpp:" in head[:own] else 0)
    by_torch = bool(ranks)
    if not by_torch and (b"<std" in head or b"[rank: " in head or b" pid=" in head or b" TP" in head):
        ranks = [b"".join(found) for found in _OTHER_RANK.findall(head)]
    local_ranks = _TEE.findall(head)
    task = _SRUN_LABEL.match(head)
    return Speaker(
        int(ranks[-1]) if ranks else None,
        int(local_ranks[-1]) if local_ranks else None,
        int(task[1]) if task else None,
        by_torch,
        by_role,
    )


@lru_cache(maxsize=256)
def group(head: bytes) -> Group:
    """The process group in `[PG ID 1 PG GUID 5(tp) Rank 2]` and its older forms. That rank is group-local."""
    brackets = _GROUP.findall(head)
    if not brackets:
        new = _NEW_BACKEND.search(head)
        return Group(new["name"].decode(), int(new["rank"]), new["name"] != b"0") if new else Group()
    rank = brackets[-1][3]
    for index, name, about, named_rank in reversed(brackets[-2:]):
        if name and named_rank == rank:
            is_subgroup = about != b"default_pg" if about else index not in (b"", b"0")
            return Group(name.decode(), int(rank), is_subgroup)
    return Group(None, int(rank))
