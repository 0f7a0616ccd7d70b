"""`nccl-exporter inspect`: a whole job as it is now, or the list of jobs."""

import argparse
import os
import sys

from nccl_exporter.blame import Status
from nccl_exporter.commands.gather import Answers, gather
from nccl_exporter.config import Parser, add_client_settings, checked
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle
from nccl_exporter.outputs.inspected import as_html, as_json, as_text, findings
from nccl_exporter.outputs.terminal import print_report
from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.sources.bundles import read_bundle, write_bundle
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.text import printable

_HEALTHY, _STALLED_OR_FAILED, _COULD_NOT_TELL = 0, 1, 2
_WRITERS = {"text": as_text.one_job, "json": as_json.one_job, "html": as_html.one_job}
_JOBS_LISTED = 50


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("job", nargs="?", metavar="JOB", help="NAME, NAMESPACE/NAME or a Slurm job id; without it, the jobs are listed")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--nodes", metavar="LIST", help="host[:port] items, or a Slurm host list such as gpu[001-064]")
    source.add_argument("--prometheus", metavar="URL", help="find the nodes through the Prometheus that scrapes them")
    source.add_argument("--bundle", metavar="FILE", help="show what --save wrote; - is standard input")
    add("--cluster", metavar="NAME", help="the `cluster` label, where one Prometheus holds several")
    add("--format", choices=tuple(_WRITERS), default="text", help="of the report (default: text)")
    add("--save", metavar="FILE", help="also keep the evidence as a bundle; - prints it in place of the report")
    add(
        "--timeout",
        default="5s",
        type=checked(parse_duration),
        metavar="DURATION",
        help="for each node's answer (default: 5s)",
    )
    add_client_settings(parser)


def run(args: argparse.Namespace) -> int:
    if args.bundle:
        job = WholeJob(read_bundle(args.bundle))
    else:
        answers = gather(args)
        jobs = jobs_of(answers.nodes, answers.unseen, answers.time, answers.wanted)
        if not args.job and not args.save and args.format != "html":
            write = as_json.job_list if args.format == "json" else as_text.job_list
            print_report(write(jobs, answers.unseen))
            return _exit_status_of_list(jobs, answers)
        job = _the_one(jobs, args.job, answers)
    if args.save == "-":
        print_report(encode_bundle(job.bundle).decode())
        return _exit_status(job)
    # The evidence is saved first, and the report is shown even if that fails.
    problem = _save(job, args.save) if args.save else None
    print_report(_WRITERS[args.format](job))
    if problem:
        raise problem
    return _exit_status(job)


def _the_one(jobs: list[WholeJob], name: str | None, answers: Answers) -> WholeJob:
    if len(jobs) == 1:
        return jobs[0]
    known = jobs or jobs_of(answers.nodes, answers.unseen, answers.time)
    problem = f"several jobs answer to {name}" if jobs else f"no job {name} is in sight"
    error = InputError(
        (problem if name else "--save and --format html need a JOB")
        + (". These are:" if jobs else ". Known jobs:" if known else "")
    )
    lines = [f"{job.title} ({job.status})" for job in known[:_JOBS_LISTED]]
    if len(known) > _JOBS_LISTED:
        lines.append(f"and {len(known) - _JOBS_LISTED:,} more")
    lines += [f"Out of sight: {line}" for line in findings.by_reason((n.node, n.reason) for n in answers.unseen)]
    for line in lines:
        error.add_note(line)
    raise error


def _save(job: WholeJob, path: str) -> InputError | None:
    try:
        write_bundle(job.bundle, path)
    except OSError as error:
        return InputError(f"the bundle was not saved to {path}: {error.strerror}")
    print(f"Saved the evidence in {printable(os.path.abspath(path), 1000)}", file=sys.stderr)
    return None


def _exit_status(job: WholeJob) -> int:
    if job.status is Status.UNKNOWN:
        return _COULD_NOT_TELL
    return _STALLED_OR_FAILED if job.status in (Status.STALLED, Status.FAILED) else _HEALTHY


def _exit_status_of_list(jobs: list[WholeJob], answers: Answers) -> int:
    statuses = set(map(_exit_status, jobs))
    if _STALLED_OR_FAILED in statuses:
        return _STALLED_OR_FAILED
    return _COULD_NOT_TELL if _HEALTHY not in statuses and (jobs or answers.unseen) else _HEALTHY
