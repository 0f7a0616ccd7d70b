"""`nccl-exporter selftest`: proves the product on this node, with the user's own PyTorch."""

import signal
import sys
import tempfile
from pathlib import Path

import msgspec

from nccl_exporter.commands.probe import install_probe
from nccl_exporter.config import UsageError
from nccl_exporter.selftest.machine import choose_python
from nccl_exporter.selftest.runner import Report, run_checks
from nccl_exporter.text import printable


def run(python: str | None, output: str) -> int:
    # As exceptions, they let the ranks be ended and the folder be removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    report = Report()
    try:
        with tempfile.TemporaryDirectory(prefix="nccl-selftest-") as folder:
            probe = install_probe(str(Path(folder, "probe"))).parent
            run_checks(choose_python(python), probe, report, _tell)
    except (OSError, UsageError) as error:
        report.error = printable(str(error), 600)
    if output == "json":
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    elif report.checks:
        print(_as_text(report))
    if report.error:
        _tell(f"nccl-exporter: {report.error}")
    return report.exit_status


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _as_text(report: Report) -> str:
    backend = report.backend if report.implementation in (None, report.backend) else f"nccl ({report.implementation})"
    gpus = f"{report.gpus} x {report.gpu_model}" if report.gpus else "no GPU"
    lines = [printable(f"Backend {backend}, with PyTorch {report.torch}, Python {report.python} and {gpus}", 300), ""]
    lines += [f"{check.result:8} {check.name:17} {check.detail}" for check in report.checks]
    results = [check.result for check in report.checks]
    lines += ["", ", ".join(f"{results.count(each)} {each}" for each in ("passed", "failed", "skipped")) + "."]
    if report.backend == "gloo":
        lines.append("That Python sees no GPU, so this says nothing of NCCL.")
    if report.exit_status == 1:
        lines.append("For a bug report, attach the output of `nccl-exporter selftest --format json`.")
    return "\n".join(lines)
