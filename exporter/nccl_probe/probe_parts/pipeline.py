"""The rank's place in a pipeline, by the groups in which it sends and receives."""

from __future__ import annotations

import re
from typing import Sequence

from .groups import Group
from .wire import MAX_PEERS, Json

_PIPELINE, _RING = re.compile(r"(?i)pipe|(?<![a-z])pp(?![a-z])"), re.compile(r"(?i)context|(?<![a-z])cp(?![a-z])")


def place_in_pipeline(groups: Sequence[Group], rank: int, world_size: int) -> Json:
    """In a group made for the pipeline, the rank's number is its stage. In the world's, only its partners tell."""
    named = [group for group in groups if _PIPELINE.search(group.description)]
    sending = [group for group in groups if (group.mixed or group.partners) and not _RING.search(group.description)]
    for group in named + sorted(sending, key=lambda group: min(group.members) - max(group.members)):
        if len(group.members) > 1 and (group in named or len(group.members) < world_size):
            return {"sends": True, "stage": group.members.get(rank)}
    partners = {partner for group in sending for partner in list(group.partners)}
    return {"sends": bool(sending), "partners": sorted(partners)[:MAX_PEERS]}
