"""Bundles the probe's modules into the one sitecustomize.py. A test fails when the bundle drifts."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "exporter/nccl_probe"
BUNDLE, PARTS = FOLDER / "sitecustomize.py", FOLDER / "probe_parts"
_EMPTY = 'SOURCES: "dict[str, str]" = {}\n'


def rendered():
    sources = {path.stem: path.read_text() for path in sorted(PARTS.glob("*.py")) if path.stem != "__init__"}
    boot = sources.pop("boot")
    assert _EMPTY in boot
    assert not any("'''" in source for source in sources.values())
    table = "".join(f"    \"{name}\": r'''{source}''',\n" for name, source in sources.items())
    notice = "# Written by `make generate` from the files in probe_parts/. Edit those.\n"
    return boot.replace(_EMPTY, notice + _EMPTY.replace("{}", "{\n" + table + "}"))


if __name__ == "__main__":
    BUNDLE.write_text(rendered())
