"""Writes the dashboards' JSON, or checks that it is up to date."""

import argparse
import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana import exporter, fleet, goodput, job, node, runbooks
from rules import generated

FOLDER = Path(__file__).with_name("dashboards")


def render() -> dict[str, str]:
    """Each file's name and text."""
    built = [module.build() for module in (fleet, job, node, goodput, exporter, runbooks)]
    plain = json.loads(json.dumps(built, cls=JSONEncoder), object_hook=_without_sdk_defaults)
    return {f"{board['uid']}.json": json.dumps(board, indent=2, sort_keys=True) + "\n" for board in plain}


def _without_sdk_defaults(part: dict[str, object]) -> dict[str, object]:
    """The SDK writes keys that Grafana's schema rejects, and one that would hide every link in a menu."""
    return {
        key: value
        for key, value in part.items()
        if key not in ("auto", "auto_count", "auto_min", "footer", "exemplars") and value != "inControlsMenu"
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m grafana", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if any file differs")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the JSON is (default: grafana/dashboards)")
    options = parser.parse_args(arguments)
    wanted = render()
    if options.check:
        return generated.check(options.folder, wanted, "*.json", parser.prog)
    return generated.write(options.folder, wanted)


if __name__ == "__main__":
    sys.exit(main())
