"""Writes the Prometheus rule files and a shard's config, or checks that they are up to date."""

import argparse
import sys
from pathlib import Path

from rules.files import FILES
from rules.sharding import SHARD
from rules.writer import to_yaml

FOLDER = Path(__file__).resolve().parents[1] / "deploy" / "prometheus"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m rules", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if any file differs")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the YAML is (default: deploy/prometheus)")
    options = parser.parse_args(arguments)
    wanted = {file.name: to_yaml(file) for file in FILES}
    if options.folder == FOLDER:
        wanted["../sharded/shard.yml"] = SHARD
    if not options.check:
        options.folder.mkdir(parents=True, exist_ok=True)
        for name, text in wanted.items():
            (options.folder / name).write_text(text)
        return 0
    names = {*wanted, *(path.name for path in options.folder.glob("*.rules.yml"))}
    found = {name: (options.folder / name).read_text() for name in names if (options.folder / name).exists()}
    for name in sorted(wanted.keys() | found.keys()):
        if name not in wanted:
            print(f"{name} has no generator: delete it", file=sys.stderr)
        elif wanted[name] != found.get(name):
            print(f"{name} differs from its generator: run `python -m rules`", file=sys.stderr)
    return int(found != wanted)


if __name__ == "__main__":
    sys.exit(main())
