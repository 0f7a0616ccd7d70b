"""Writes the Prometheus rule files and a shard's config, or checks that they are up to date."""

import argparse
import sys
from pathlib import Path

from rules import generated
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
    if options.check:
        return generated.check(options.folder, wanted, "*.rules.yml", parser.prog)
    return generated.write(options.folder, wanted)


if __name__ == "__main__":
    sys.exit(main())
