"""What the command line offers."""

import io
import json
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from lab.log_lines import STORY
from lab.log_messages import MESSAGES
from nccl_exporter import cli
from nccl_exporter.config import UsageError, daemon_parser, settings_from
from tests.contract import items


def call(*arguments):
    """The exit status and the output."""
    output = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with redirect_stdout(output), redirect_stderr(io.StringIO()):
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as end:
            status = end.code
    return status, output.buffer.getvalue().decode()


def commands(_):
    status, overview = call("--help")
    if status == 0:
        yield "entry nccl_exporter.cli.main"
    for command in re.findall(r"(?m)^  ([a-z][a-z-]+) ", overview):
        status, text = call(command, "--help")
        if status == 0:
            yield f"command {command}"
            for flag, argument in _flags(text):
                yield f"flag {command} {flag}"
                yield from (f"flag {command} {flag}={choice}" for choice in _choices(argument))


def _flags(text):
    headings = (re.split(r"  ", line.strip())[0] for line in text.splitlines() if line.startswith("  -"))
    return [found for heading in headings for found in re.findall(r"(--[\w.-]+)(?: (\S+))?", heading)]


def _choices(argument):
    return argument[1:-1].split(",") if argument.startswith("{") else []


def variables_and_keys(folder):
    """A variable or a key counts only if it does what its flag does."""
    file = folder / "config.yml"
    file.write_text("node.name: named-in-the-file")
    samples = {"HOST:PORT": "127.0.0.1:9", "DURATION": "47s", "REGEX": r"at (?P<step>\d+)", "FILE": file, "DIR": folder}
    default = _settings()
    for flag, argument in _flags(call("serve", "--help")[1]):
        name = flag[2:]
        if name in ("help", "version") or name.startswith("no-"):
            continue
        if argument:
            value = str(samples.get(argument) or (_choices(argument) or ["sample"])[0])
            expected = _settings(f"{flag}={value}")
        else:
            value = "false" if _settings(flag) == default else "true"
            expected = _settings(flag if value == "true" else f"--no-{name}")
        if expected in (default, None):
            continue
        variable = "NCCL_EXPORTER_" + re.sub(r"[.-]", "_", name).upper()
        with mock.patch.dict(os.environ, {variable: value}):
            if _settings() == expected:
                yield f"variable {variable}"
        (folder / "key.yml").write_text(json.dumps({name: value}))
        if _settings(f"--config.file={folder}/key.yml") == expected:
            yield f"config-key {name}"


def _settings(*arguments):
    try:
        return settings_from(daemon_parser().parse_args(list(arguments)))
    except UsageError:
        return None


def analyses(folder):
    for text in (STORY, *(line for lines in MESSAGES.values() for line in lines)):
        (folder / "job.log").write_text(text + "\n")
        status, output = call("analyze", "--format=json", folder / "job.log")
        report = json.loads(output)
        yield f"exit analyze {status} {'failed' if report['failed'] else 'healthy'}"
        yield from items.of_json("analyze", report)
    yield f"exit analyze {call('analyze', folder / 'missing')[0]} could-not-run"
