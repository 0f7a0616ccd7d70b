"""Writes a past into a folder that a real Prometheus then serves."""

import json
import subprocess

from lab.toolchain import require


def backfill(folder, series, block_hours=2):
    """`series` gives a name, its labels, and its samples as (Unix time, value). Those of one name come together."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "past.txt"
    with path.open("w") as file:
        for name, labels, samples in series:
            pairs = ",".join(f"{label}={json.dumps(text, ensure_ascii=False)}" for label, text in labels.items())
            file.writelines(f"{name}{{{pairs}}} {value} {at}\n" for at, value in samples)
        file.write("# EOF\n")
    command = "tsdb", "create-blocks-from", f"--max-block-duration={block_hours}h", "-q", "openmetrics"
    subprocess.run([require("promtool"), *command, path, folder], check=True, capture_output=True)
    path.unlink()
    return folder
