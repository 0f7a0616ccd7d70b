"""Fuzzes each reader of untrusted input with atheris, under a memory cap. A failing input is saved in this folder."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nccl_exporter"]):
    from benchmarks.fuzz_targets import TARGETS

_SHORT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: each in turn")
    parser.add_argument("--inputs", type=int, default=1_000_000, help="for each target")
    parser.add_argument("--seconds", type=int, default=300, help="at most, for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=512, help="the cap on resident memory")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.corpus:
        name = options.target[-1]
        TARGETS[name].run(TARGETS[name].seeds()[0])  # What it builds once must not count as a slow input.
        flags = f"-runs={options.inputs} -max_total_time={options.seconds} -rss_limit_mb={options.megabytes}"
        if TARGETS[name].longest < _SHORT:
            flags += " -len_control=0"  # A slow target would never get to its longer inputs.
        flags += f" -seed={options.seed} -max_len={TARGETS[name].longest} -artifact_prefix={name}-"
        atheris.Setup(
            [sys.argv[0], *flags.split(), "-timeout=25", "-print_final_stats=1", options.corpus], TARGETS[name].run
        )
        atheris.Fuzz()
    failed = []
    for name in options.target or TARGETS:
        # libFuzzer ends its process, so each target gets one of its own.
        with tempfile.TemporaryDirectory() as corpus:
            for number, seed in enumerate(TARGETS[name].seeds()):
                Path(corpus, str(number)).write_bytes(seed)
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--target", name, "--corpus", corpus]
            done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        lines = done.stderr.splitlines()
        print(
            name,
            *(line.removeprefix("stat::") for line in lines if line.startswith(("stat::n", "stat::p"))),
            flush=True,
        )
        if done.returncode:
            failed.append(name)
            print(*lines[-40:], sep="\n", flush=True)
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
