"""The time and memory of `analyze` on the Flight Recorder dumps of a large job, and torchfrtrace's beside it."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks.common import arguments, progress, run_measured, show
from lab.dumps import document, entry

CULPRIT = 5
TOOLS = Path(sys.executable).parent
STACK = [{"name": f"call_{depth}", "filename": f"/job/layer_{depth}.py", "line": depth} for depth in range(40)]


def call(seq: int, done: bool) -> dict:
    """With every field that PyTorch 2.14 writes. As there, the frames are shared between entries."""
    sizes = {"output_sizes": [[256]], "output_dtypes": ["Float"], "timeout_ms": 600_000, "thread_id": "1"}
    times = {"time_discovered_completed_ns": 1_800_000_000_000_000_000 + seq if done else None, "thread_name": "python"}
    return entry(seq, done, frames=list(STACK), process_group=("0", "default_pg"), **sizes, **times)


def write_job(folder: Path, ranks: int, entries: int) -> None:
    finished = [call(seq, True) for seq in range(1, entries)]
    members = {"0": list(range(ranks))}
    waiting = pickle.dumps(document(*finished, call(entries, False), members=members), 2)
    halted = pickle.dumps(document(*finished, members=members), 2)
    for rank in range(ranks):
        (folder / f"trace_rank_{rank}").write_bytes(halted if rank == CULPRIT else waiting)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=4096)
    options = parser.parse_args()
    rows = []
    for ranks, entries, has_peer in progress(
        [(64, 2000, True), (options.ranks, 200, False), (options.ranks, 2000, False)], "dumps"
    ):
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), ranks, entries)
            output, seconds, peak = run_measured(TOOLS / "nccl-exporter", "analyze", "--format", "json", folder)
            is_right = json.loads(output)["suspect_ranks"] == [CULPRIT]
            rows.append(["analyze", ranks, entries, f"{seconds:.1f}", f"{peak:.0f}", "right" if is_right else "WRONG"])
            if has_peer:
                peer = TOOLS / "torchfrtrace", folder, "--prefix", "trace_rank_"
                output, seconds, peak = run_measured("sh", "-c", 'exec "$@" 2>&1', "sh", *peer)  # it reports on stderr
                verdict = "right" if f"issing ranks: {{{CULPRIT}}}".encode() in output else output[-200:].decode()
                rows.append(["torchfrtrace", ranks, entries, f"{seconds:.1f}", f"{peak:.0f}", verdict])
    show("dumps", ("tool", "dumps", "entries", "seconds", "peak MiB", "verdict"), rows)


if __name__ == "__main__":
    main()
