"""Nodes and jobs are upgraded at different times, so each daemon must read the other release's probe.

The released probes cannot read nccl2, so `make` runs the jobs on the old backend unless TORCH names another release.
"""

import itertools
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import FIRST_RELEASE, PREVIOUS_RELEASE, ROOT, arguments, code_of, progress, show
from lab.daemon import EXPORTER, Daemon
from lab.jobs import Job
from lab.platforms import Gloo, StandIn

CULPRIT = 1


def hang(folder: Path, kind: type[Gloo], probe: Path, daemon: Path) -> tuple[str, ...]:
    """Both are the `exporter` folders of checkouts."""
    with kind(folder) as platform:
        options = platform.daemon_options([0, 1])
        options["env"] = options.get("env", {}) | {"PYTHONPATH": str(daemon)}
        env = {"PYTHONPATH": str(probe / "nccl_probe")}
        with (
            Daemon(command=[EXPORTER], **options) as running,
            Job(folder, ranks=2, platform=platform, probe=False, env=env, forks=True) as job,
        ):
            job.wait_for_steps(20)
            own = {"training_job": job.name}
            running.wait_for(lambda m: len(m.select("nccl_rank_info", basis="probe", **own)) == 2, "both probes", 120)
            job.inject("sleep", CULPRIT)
            seen = running.wait_for(lambda m: m.select("nccl_stall_suspect_info", **own), "a suspect", 120)
    dropped = sum(each.value for each in seen.select("nccl_exporter_dropped_total", collector="probe"))
    return ",".join(seen.by("rank", "nccl_stall_suspect_info", **own)), f"{dropped:.0f}"


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("--release", action="append", help="a commit of this repository; default: each release")
    releases = parser.parse_args().release or [FIRST_RELEASE, PREVIOUS_RELEASE]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        code = {"this": ROOT / "exporter"} | {release: stack.enter_context(code_of(release)) for release in releases}
        pairs = [pair for release in releases for pair in ((release, "this"), ("this", release))]
        cases = list(itertools.product((Gloo, StandIn), pairs))
        rows = [
            (kind.name, probe, daemon, *hang(Path(tempfile.mkdtemp(dir=scratch)), kind, code[probe], code[daemon]))
            for kind, (probe, daemon) in progress(cases, "Hanging")
        ]
    show(f"Rank {CULPRIT} hangs", ("on", "probe", "daemon", "named", "records dropped"), rows)
    return int(any(row[3:] != (str(CULPRIT), "0") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
