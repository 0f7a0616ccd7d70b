"""Settings, from flags, then environment variables, then a YAML file."""

import argparse
import os
import re
import socket
from collections.abc import Callable, Iterator
from dataclasses import fields
from ipaddress import ip_address
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import configargparse

from nccl_exporter import __version__, limits
from nccl_exporter.collectors import COLLECTORS
from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.parsers.log_paths import POD_LOGS
from nccl_exporter.parsers.progress import compile_step_pattern
from nccl_exporter.settings import Settings
from nccl_exporter.tokens import INSTALLED, read_token

T = TypeVar("T")

DEFAULT_ADDRESS = ("", 10128)
# Kubernetes sets these in every pod, for each Service whose name starts as ours does.
_SERVICE_LINK = re.compile(r"(^|_)(SERVICE_(HOST|PORT\w*)|PORT(_\d+_[A-Z_]+)?)$")


class UsageError(Exception):
    """The user's to fix. It is shown as one line, with exit status 2."""


class _YamlFile(configargparse.ConfigFileParser):  # type: ignore[misc]
    """Keys are the flags' names, whole (`stall.after: 30s`) or nested."""

    def get_syntax_description(self) -> str:
        return ""

    def parse(self, stream: IO[bytes]) -> dict[str, str | list[str]]:
        import yaml

        data = stream.read(limits.MIB + 1)
        if len(data) > limits.MIB:
            raise UsageError(f"{stream.name}: over 1 MiB, so not a config file")
        try:
            # The base loader keeps every value as typed: `:10128` and `1:30` are not numbers.
            document = yaml.load(data, yaml.BaseLoader) or {}
            if not isinstance(document, dict):
                raise UsageError(f"{stream.name}: expected lines of `key: value`")
            settings = dict(self._flatten(document, "", stream.name))
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{stream.name}: not valid YAML: {' '.join(str(error).split())}") from None
        known = {option[2:] for action in daemon_parser()._actions for option in action.option_strings}
        for key in settings.keys() - (known - {"help", "version", "config.file"}):
            raise UsageError(f"{stream.name}: unknown key {key}{_suggestion(key, known)}")
        return settings

    def _flatten(self, section: dict[str, Any], prefix: str, file: str) -> Iterator[tuple[str, str | list[str]]]:
        for key, value in section.items():
            if isinstance(value, dict) and prefix.count(".") < 2:
                yield from self._flatten(value, f"{prefix}{key}.", file)
            elif not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
                raise UsageError(f"{file}: {prefix}{key} must be a value or a list of values")
            elif value not in ("", "null", "~", []):
                yield f"{prefix}{key}", value


def _suggestion(word: str, known: set[str], prefix: str = "", likeness: float = 0.6) -> str:
    import difflib

    return "".join(f"; did you mean {prefix}{match}?" for match in difflib.get_close_matches(word, known, 1, likeness))


class Parser(configargparse.ArgumentParser):  # type: ignore[misc]
    def __init__(self, prog: str, description: str, variables: str = "NCCL_EXPORTER_", **options: Any) -> None:
        self._variables = variables
        super().__init__(
            prog=prog,
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            config_file_parser_class=_YamlFile,
            config_file_open_func=lambda path: open(path, "rb"),  # noqa: SIM115 - the library closes it
            add_config_file_help=False,
            add_env_var_help=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[^\s=]+)", message):
            message += _suggestion(unknown[1], set(self._option_string_actions))
        raise UsageError(message)

    def refuse_unknown_variables(self, *, only_near_misses: bool = False) -> None:
        """With `only_near_misses`, others may share the prefix, as a job's own settings do."""
        prefix = self._variables
        known = {action.env_var.removeprefix(prefix) for action in self._actions if getattr(action, "env_var", None)}
        for name in sorted(name.removeprefix(prefix) for name in os.environ if name.startswith(prefix)):
            if name in known or _SERVICE_LINK.search(name):
                continue
            suggestion = _suggestion(name, known, prefix, 0.85 if only_near_misses else 0.4)
            if suggestion or not only_near_misses:
                raise UsageError(f"unknown variable {prefix}{name}{suggestion}")

    def switch(self, flag: str, summary: str, dest: str, *, default: bool = False) -> None:
        summary += f" (default: {'on' if default else 'off'})"
        self.setting(flag, summary, action=argparse.BooleanOptionalAction, default=default, dest=dest)

    def setting(self, flag: str, summary: str, **options: Any) -> None:
        variable = self._variables + re.sub(r"[.-]", "_", flag[2:]).upper()
        if isinstance(options.get("default"), str):
            summary += " (default: %(default)s)"
        self.add_argument(flag, help=summary, env_var=variable, **options)


def checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    """Keeps the converter's own message, which argparse would replace."""

    def parse(text: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise ValueError(f"{text!r} is not HOST:PORT, such as :10128 or 127.0.0.1:10128")
    return host.strip("[]"), int(port)


def _folder(text: str) -> str:
    if not os.path.isdir(text):
        raise ValueError(f"{text} is not a folder")
    return os.path.normpath(text)


def add_parsing_settings(parser: Parser) -> None:
    """The settings that `analyze` shares with the daemon."""
    parser.setting("--config.file", "a YAML file whose keys are the flags' names", is_config_file=True, metavar="FILE")
    parser.setting(
        "--logs.step-pattern",
        "a regular expression for your own progress lines, with a group named step (repeatable)",
        dest="step_patterns",
        action="append",
        default=[],
        type=checked(compile_step_pattern),
        metavar="REGEX",
    )


def add_web_settings(parser: Parser, address: str) -> None:
    add = parser.setting
    add(
        "--web.listen-address",
        "where to serve",
        dest="address",
        default=address,
        type=checked(_address),
        metavar="HOST:PORT",
    )
    add("--web.config.file", "TLS settings, in the format of exporter-toolkit", dest="web_config", metavar="FILE")


def add_token_setting(parser: Parser) -> None:
    summary = f"the token that guards stacks (default: {INSTALLED}, or else one of this user's own)"
    parser.setting("--token-file", summary, dest="token", type=checked(read_token), metavar="FILE")


def add_client_settings(parser: Parser) -> None:
    """For the commands that ask the nodes."""
    add_token_setting(parser)
    add_client_config(parser, "nodes", "the nodes")
    add_client_config(parser, "prometheus", "Prometheus")


def add_client_config(parser: Parser, name: str, whom: str) -> None:
    summary = f"TLS settings and credentials for {whom}, as in a scrape job"
    parser.setting(f"--{name}.config.file", summary, dest=f"{name}_config", metavar="FILE")


def cannot_listen(address: tuple[str, int], error: OSError | UnicodeError) -> UsageError:
    return UsageError(f"cannot listen on {address[0]}:{address[1]}: {getattr(error, 'strerror', None) or error}")


def add_log_level(parser: Parser) -> None:
    parser.setting(
        "--log.level",
        "the least severe messages to print",
        dest="log_level",
        default="info",
        type=lambda text: {"warning": "warn"}.get(text.lower(), text.lower()),
        choices=("debug", "info", "warn", "error"),
    )


def daemon_parser(prog: str = "nccl-exporter", description: str = "") -> Parser:
    parser = Parser(prog, description, usage="%(prog)s [FLAGS]")
    add, switch = parser.setting, parser.switch
    duration = {"type": checked(parse_duration), "metavar": "DURATION"}
    folder = {"type": checked(_folder), "metavar": "DIR"}
    parser.add_argument("--version", action="version", version=f"nccl-exporter {__version__}")
    add_web_settings(parser, ":10128")
    add(
        "--web.advertise-ip",
        "where `inspect` reaches this daemon, if its Prometheus has no list of targets",
        dest="advertised_ip",
        type=checked(ip_address),
        metavar="IP",
    )
    switch("--web.evidence", "serve /evidence, which `inspect` reads", "serves_evidence", default=True)
    add_token_setting(parser)
    add(
        "--logs",
        f"a log file, glob or folder to follow (repeatable; default: {POD_LOGS} where it exists)",
        action="append",
        metavar="GLOB_OR_DIR",
    )
    add_parsing_settings(parser)
    add("--node.name", "this node's name in labels (default: the host name)", dest="node", metavar="NAME")
    add("--stall.after", "how long a rank may go without progress", dest="stall_after", default="10s", **duration)
    add("--stall.max", "how far a job's normal pauses may raise that", dest="stall_max", default="60s", **duration)
    add("--job.retention", "how long a finished job's series stay", dest="retention", default="15m", **duration)
    for name, collector in COLLECTORS.items():
        switch(f"--collector.{name}", collector.summary, f"collector.{name}", default=collector.default)
    switch("--processes.own-user", "pass over other users' processes", "own_user_only")
    add(
        "--exit-with",
        "stop once this process has ended, and so have the ranks of the daemon's own Slurm job",
        dest="exit_with",
        type=int,
        metavar="PID",
    )
    switch("--metrics.groups", "export sequence numbers for each group", "group_metrics", default=True)
    switch(
        "--stacks.native", "also take native stacks of a stalled job, which pauses each rank briefly", "native_stacks"
    )
    add("--probe.dir", "a folder that probes write to, where /proc does not show them", dest="probe_dir", metavar="DIR")
    add("--probe.install-dir", "write the probe into this folder at start", dest="probe_install_dir", metavar="DIR")
    add("--nvml.interval", "how often to read the GPUs", dest="nvml_interval", default="10s", **duration)
    add("--nvml.library", "the path of libnvidia-ml.so.1, if the loader lacks it", dest="nvml_library", metavar="FILE")
    add(
        "--nvml.release-file",
        "let go of the driver while this file exists",
        dest="nvml_release_file",
        default="/run/nccl-exporter/release-gpus",
        metavar="FILE",
    )
    add("--path.procfs", "where procfs is mounted", dest="procfs", default="/proc", **folder)
    add("--path.sysfs", "where sysfs is mounted", dest="sysfs", default="/sys", **folder)
    add_log_level(parser)
    return parser


def settings_from(args: argparse.Namespace) -> Settings:
    values = {
        **vars(args),
        "logs": args.logs or ([POD_LOGS] if os.path.isdir(POD_LOGS) else []),
        "node": args.node or socket.gethostname(),
        "collectors": frozenset(name for name in COLLECTORS if getattr(args, f"collector.{name}")),
    }
    return Settings(**{field.name: values[field.name] for field in fields(Settings)})


def trusted_log_folders(patterns: list[str]) -> set[str]:
    """The kubelet's folder, and those that --logs itself names as holding pods' folders."""
    trusted = {POD_LOGS}
    for pattern in patterns:
        named = Path(os.path.abspath(re.sub(r"[^/]*[*?[].*", "", pattern)))
        trusted.update(str(folder) for folder in (named, *named.parents) if folder.name == "pods")
    return trusted
