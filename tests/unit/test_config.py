import pytest

from nccl_exporter.cli import main
from nccl_exporter.config import daemon_parser, settings_from, trusted_log_folders
from nccl_exporter.parsers.durations import parse_duration

NESTED = "web:\n  listen-address: :9999\nstall:\n  after: 1m30s\nlogs: [/a, /b/*.log]\ncollector:\n  nvml: false\n  kernel: yes\n"
FLAT = "# ours\nweb.listen-address: ':9999'\nstall.after: 90\nlogs:\n- /a\n- /b/*.log\ncollector.nvml: no\ncollector.kernel: true\nnode.name:\n"


def settings(*flags, env=None):
    return settings_from(daemon_parser().parse_args(list(map(str, flags)), env_vars=env or {}))


def test_no_flags_are_needed():
    found = settings()
    assert (found.address, found.stall_after, "kernel" in found.collectors) == (("", 10128), 10, False)


@pytest.mark.parametrize("text", [NESTED, FLAT])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_however_it_was_saved(tmp_path, text, encoding, newline):
    (tmp_path / "c.yml").write_text(text, encoding, newline=newline)
    found = settings("--config.file", tmp_path / "c.yml")
    assert (found.address, found.stall_after, found.logs) == (("", 9999), 90, ["/a", "/b/*.log"])
    assert found.collectors & {"nvml", "kernel"} == {"kernel"}


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(tmp_path):
    (tmp_path / "c.yml").write_text("stall.after: 1s\nstall.max: 1s\njob.retention: 1s\ncollector.nvml: false\n")
    env = {"CONFIG_FILE": str(tmp_path / "c.yml"), "STALL_AFTER": "2s", "STALL_MAX": "2s", "COLLECTOR_LOGS": "false"}
    found = settings("--stall.after=3s", "--collector.nvml", env={f"NCCL_EXPORTER_{k}": v for k, v in env.items()})
    assert (found.stall_after, found.stall_max, found.retention) == (3, 2, 1)
    assert found.collectors & {"nvml", "logs"} == {"nvml"}


def test_a_step_pattern_in_the_file_is_compiled(tmp_path):
    (tmp_path / "c.yml").write_text("logs.step-pattern:\n  - 'tick (?P<step>\\d+)'\n")
    (pattern,) = settings("--config.file", tmp_path / "c.yml").step_patterns
    assert pattern.search(b"tick 12")["step"] == b"12"


@pytest.mark.parametrize(
    ("argv", "config", "cause"),
    [
        (["--stall.afte=1s"], None, "did you mean --stall.after"),
        (["--stall.after=soon"], None, "'soon' is not a duration"),
        (["--stall.after=0s"], None, "above zero"),
        (["--web.listen-address=10128"], None, "HOST:PORT"),
        (["--web.listen-address=:99999"], None, "HOST:PORT"),
        (["--path.procfs=/nowhere"], None, "/nowhere is not a folder"),
        (["--logs.step-pattern=("], None, "--logs.step-pattern"),
        (["--config.file=/nowhere.yml"], None, "/nowhere.yml"),
        (["analyse", "x"], None, "unknown command 'analyse'"),
        (["run"], None, "run needs a command"),
        ([], "stall.afer: 1s", "unknown key stall.afer; did you mean stall.after"),
        ([], "collector.nvml: maybe", "maybe"),
        ([], "stall.after: [1s, 2s]", "stall.after"),
        ([], "logs: [{a: b}]", "logs must be a value or a list of values"),
        ([], "a: [\n\tb", "not valid YAML"),
        ([], "just words", "key: value"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(tmp_path, capsys, argv, config, cause):
    if config:
        (tmp_path / "c.yml").write_text(config)
        argv = [f"--config.file={tmp_path / 'c.yml'}"]
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1m30s", 90), ("250ms", 0.25), (" 1.5h ", 5400)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_only_a_named_pods_folder_is_trusted():
    trusted = trusted_log_folders(["/host/pods/team_*/*/*.log", "/scratch", "/data/*/pods"])
    assert trusted == {"/var/log/pods", "/host/pods"}
