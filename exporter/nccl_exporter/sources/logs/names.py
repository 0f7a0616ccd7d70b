"""Which names a pattern matches, and which of them are logs."""

import fnmatch
import os
import re
from collections.abc import Collection

States = frozenset[int]  # the positions in a pattern that a folder's entries are matched against

_WILDCARD = re.compile(r"[*?\[]")
_ROTATED = re.compile(r"(.+?)(?:\.\d{1,3}|[.-]\d{4}-?\d\d-?\d\d[-_\dT:]{0,16}|\.old)")
_ARCHIVES = re.compile(r"\.(gz|bz2|xz|zst|lz4|zip|tar|tgz|tmp|swp)$")
_NOT_LOGS = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|gguf|onnx|h5|npy|npz|pkl|pickle|arrow|parquet|idx|db|sqlite|wandb"
    r"|json|yaml|yml|toml|csv|tsv|md|html|py|pyc|ipynb|sh|sbatch|slurm|c|cc|cpp|cu|h|so|nsys-rep"
    r"|png|jpg|jpeg|gif|pdf|wav|flac|mp3|mp4)$|tfevents|trace_rank_\d+$|^core(\.\d+)?$"
)


class Pattern:
    """A file, a folder or a glob. A folder that it matches stands for the logs beneath."""

    def __init__(self, text: str) -> None:
        self.text = os.path.abspath(os.path.expanduser(text))
        parts = self.text.split("/")[1:]
        literal = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        self.root = "/" + "/".join(parts[:literal])
        self._parts = parts[literal:]
        self._matchers = [re.compile(fnmatch.translate(part)).match for part in self._parts]
        self._end = len(self._parts)
        self.start = self._closure({0})
        self.everything: States = frozenset({self._end})

    def enter(self, states: States, name: str, *, link: bool) -> States:
        """The states inside a subfolder. Recursion never passes a link, so it cannot loop."""
        inside = {state + 1 for state in states if self._matches(state, name)}
        if not link and not name.startswith("."):
            inside |= {state for state in states if state == self._end or self._parts[state] == "**"}
        return self._closure(inside)

    def wants(self, states: States, name: str) -> bool:
        last = self._end - 1
        if last in states and self._matches(last, name) and self._parts[last] != "*":
            return not (self._parts[last].endswith("*") and _ARCHIVES.search(name))
        if self._end in states or (last in states and self._parts[last] == "*"):
            return not (name.startswith(".") or _ARCHIVES.search(name) or _NOT_LOGS.search(name))
        return False

    def _matches(self, state: int, name: str) -> bool:
        if state == self._end or self._parts[state] == "**":
            return False
        hidden = name.startswith(".") and not self._parts[state].startswith(".")
        return not hidden and (name == self._parts[state] or self._matchers[state](name) is not None)

    def _closure(self, states: set[int]) -> States:
        for state, part in enumerate(self._parts):
            if part == "**" and state in states:
                states.add(state + 1)
        return frozenset(states)


def rotated_from(name: str, names: Collection[str]) -> str | None:
    """The log among `names` of which this is a rotated copy. Numbers that start at 0 count ranks."""
    match = _ROTATED.fullmatch(name)
    return match[1] if match and match[1] in names and f"{match[1]}.0" not in names else None
