"""The command line. Each command imports only what it uses, which keeps the daemon small."""

import os
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile

from nccl_exporter.config import Parser, UsageError, add_parsing_settings, daemon_parser, settings_from
from nccl_exporter.text import printable

_OVERVIEW = """\
Finds the rank that hangs a GPU training job, and tells Prometheus.

commands:
  serve               the daemon (the default)
  run -- COMMAND      launch a job with the probe switched on
  status              the live jobs and ranks
  inspect [JOB]       a whole job, from all its nodes: who holds it up, and every stack
  goodput             where the GPU-hours went, from Prometheus
  respond             receive Alertmanager's pages: keep each incident and, if told to, free the GPUs
  analyze PATH...     the post-mortem of one job's logs and recorder dumps
  doctor              what this node lets the exporter see, and how to fix the rest
  selftest            hang small jobs in your own PyTorch, and check the answers
  install-probe DIR   write the probe into a folder, for a job's PYTHONPATH

Each flag is also an environment variable (--stall.after is NCCL_EXPORTER_STALL_AFTER)
and a key in the config file. A flag beats a variable, and a variable beats the file."""


def _serve(argv: list[str]) -> int:
    parser = daemon_parser(description=_OVERVIEW)
    settings = settings_from(parser.parse_args(argv))
    if not settings.own_user_only:  # Such a daemon has a job's variables, or its user's.
        parser.refuse_unknown_variables(only_near_misses=True)
    from nccl_exporter.commands import serve

    return serve.run(settings)


def _status(argv: list[str]) -> int:
    parser = daemon_parser("nccl-exporter status", "Show the live jobs and ranks. It takes the daemon's flags.")
    parser.add_argument("--format", choices=("text", "json"), default="text", help="(default: text)")
    args = parser.parse_args(argv)
    from nccl_exporter.commands import status

    return status.run(settings_from(args), args.format)


def _doctor(argv: list[str]) -> int:
    parser = daemon_parser(
        "nccl-exporter doctor", "Check what a daemon with these flags would see, and say what to fix."
    )
    settings = settings_from(parser.parse_args(argv))
    from nccl_exporter.commands import doctor

    return doctor.run(settings)


def _selftest(argv: list[str]) -> int:
    description = (
        "Run small jobs under a private daemon, hang them, and check the answers. It uses up to 4 GPUs, or else gloo.\n"
        "Exit 0: all right; 1: some wrong; 2: could not run."
    )
    parser = Parser("nccl-exporter selftest", description)
    parser.add_argument(
        "--python", metavar="PATH", help="the Python of your jobs (default: the first that has torch, on PATH or ours)"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="(default: text)")
    args = parser.parse_args(argv)
    from nccl_exporter.commands import selftest

    return selftest.run(args.python, args.format)


def _analyze(argv: list[str]) -> int:
    from nccl_exporter.commands import analyze

    description = (
        "Say what failed in one job, on which rank, and what to do. Exit 0: no failure; 1: failure; 2: could not run."
    )
    parser = Parser("nccl-exporter analyze", description, ignore_unknown_config_file_keys=True)
    analyze.add_arguments(parser)
    add_parsing_settings(parser)
    return analyze.run(parser.parse_args(argv))


def _inspect(argv: list[str]) -> int:
    from nccl_exporter.commands import inspect

    description = (
        "Show a whole job as it is now, or list the jobs. Exit 0: healthy; 1: stalled or failed; 2: could not tell."
    )
    parser = Parser("nccl-exporter inspect", description)
    inspect.add_arguments(parser)
    return inspect.run(parser.parse_args(argv))


def _goodput(argv: list[str]) -> int:
    from nccl_exporter.commands import goodput

    parser = Parser(
        "nccl-exporter goodput", "Say what share of the GPU-hours became training, and where the rest went."
    )
    goodput.add_arguments(parser)
    return goodput.run(parser.parse_args(argv))


def _respond(argv: list[str]) -> int:
    from nccl_exporter.commands import respond

    parser = respond.parser()
    args = parser.parse_args(argv)
    parser.refuse_unknown_variables()
    return respond.run(args)


def _run(argv: list[str]) -> int:
    from nccl_exporter.commands.probe import run_with_probe

    description = "Launch COMMAND with the probe on its PYTHONPATH. NCCL_EXPORTER_PROBE=0 switches the probe off."
    parser = Parser("nccl-exporter run", description, usage="%(prog)s [--timing] [--daemon] -- COMMAND...")
    parser.add_argument(
        "--timing",
        action="store_true",
        help="also switch on PyTorch's timing of NCCL collectives, which gives latency and finds a slow GPU",
    )
    parser.add_argument(
        "--daemon",
        action="store_true",
        help="also run a daemon on this node, as you and until the job ends, so that `inspect` needs no installed one",
    )
    flags = list(takewhile(lambda word: word.startswith("-") and word != "--", argv))
    args = parser.parse_args(flags)
    command = argv[len(flags) :]
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        raise UsageError("run needs a command, as in: nccl-exporter run -- torchrun train.py")
    if args.daemon:
        from nccl_exporter.commands.job_daemon import start_beside

        start_beside(command)
    return run_with_probe(command, timing=args.timing)


def _install_probe(argv: list[str]) -> int:
    from nccl_exporter.commands.probe import install_probe

    parser = Parser("nccl-exporter install-probe", "Write the probe into a folder of its own.")
    parser.add_argument("folder", metavar="DIR")
    folder = install_probe(parser.parse_args(argv).folder).parent.absolute()
    print(f"The probe is in {folder}. Put that folder first on a job's PYTHONPATH to switch it on.")
    return 0


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "serve": _serve,
    "run": _run,
    "status": _status,
    "inspect": _inspect,
    "goodput": _goodput,
    "respond": _respond,
    "analyze": _analyze,
    "doctor": _doctor,
    "selftest": _selftest,
    "install-probe": _install_probe,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and not words[0].startswith("-") else "serve"
    try:
        if name not in _COMMANDS:
            raise UsageError(f"unknown command {name!r}; the commands are {', '.join(_COMMANDS)}")
        return _COMMANDS[name](words)
    except UsageError as error:
        print(f"nccl-exporter: {printable(str(error), 600)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if name not in ("analyze", "inspect", "goodput"):
            raise
        # Python would exit with 1, which from the first two means that the job has failed.
        is_ours = type(error).__module__.startswith("nccl_exporter")
        lines = str(error) if is_ours else f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())
        print(f"nccl-exporter {name}:", "\n  ".join(printable(line, 1000) for line in lines), file=sys.stderr)
        return 2
