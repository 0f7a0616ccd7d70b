"""What the generators of rules and of dashboards both do with their files."""

import sys
from collections.abc import Mapping
from pathlib import Path


def write(folder: Path, wanted: Mapping[str, str]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in wanted.items():
        (folder / name).write_text(text)
    return 0


def check(folder: Path, wanted: Mapping[str, str], pattern: str, command: str) -> int:
    """Returns 1 if a file differs, or if one that matches `pattern` is not wanted."""
    names = {*wanted, *(path.name for path in folder.glob(pattern))}
    found = {name: (folder / name).read_text() for name in names if (folder / name).exists()}
    for name in sorted(names):
        if name not in wanted:
            print(f"{name} has no generator: delete it", file=sys.stderr)
        elif wanted[name] != found.get(name):
            print(f"{name} differs from its generator: run `{command}`", file=sys.stderr)
    return int(found != wanted)
