"""Writes the dashboards' JSON, or checks that it is up to date."""

import argparse
import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana import exporter, fleet, goodput, job, node, runbooks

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
    if not options.check:
        options.folder.mkdir(parents=True, exist_ok=True)
        for name, text in wanted.items():
            (options.folder / name).write_text(text)
        return 0
    found = {path.name: path.read_text() for path in options.folder.glob("*.json")}
    for name in sorted(wanted.keys() | found.keys()):
        if name not in wanted:
            print(f"{name} has no generator: delete it", file=sys.stderr)
        elif wanted[name] != found.get(name):
            print(f"{name} differs from its generator: run `python -m grafana`", file=sys.stderr)
    return int(found != wanted)


if __name__ == "__main__":
    sys.exit(main())
