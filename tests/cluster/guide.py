"""Follows the commands of a page of the docs, in one shell, as its reader would."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import textwrap
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from lab.servers import fetch, wait_until
from tests.cluster.images import ROOT


def blocks(page, heading, language="sh"):
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", section, re.DOTALL)]


def copy_checkout(folder):
    """The reader edits files in it."""
    for name in ("exporter", "deploy", "demo", "grafana/dashboards"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".dockerignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def function(name, *command):
    """A shell function that stands in for a program."""
    return f'{name}() {{ {shlex.join(map(str, command))} "$@"; }}\n'


class Shell:
    def __init__(self, process, folder):
        self._process, self._folder = process, folder

    def run(self, block):
        """Gives what was printed meanwhile. The first command that fails ends the shell, and the test."""
        script, done, log = (self._folder / name for name in ("block.sh", "done", "shell.log"))
        script.write_text(block)
        done.unlink(missing_ok=True)
        began, seen = time.monotonic(), len(log.read_text())
        print(f"source {script} </dev/null; touch {done}", file=self._process.stdin, flush=True)
        wait_until(lambda: done.exists() or self._process.poll() is not None, log.read_text, 600)
        output = log.read_text()[seen:]
        print(f"\n{textwrap.indent(block.strip(), '$ ')}\n{output}[{time.monotonic() - began:.0f} s]")
        assert done.exists(), output
        return output


@contextmanager
def shell(folder, prefix=(), **options):
    with (folder / "shell.log").open("w") as log:
        options |= {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True, "start_new_session": True}
        with subprocess.Popen([*prefix, "bash", "-e", "-o", "pipefail"], **options) as process:
            try:
                yield Shell(process, folder)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def await_the_shadow_page(prometheus_url):
    [query] = blocks("getting-started.md", "The shadow page", "promql")
    url, began = f"{prometheus_url}/api/v1/query?{urlencode({'query': query})}", time.monotonic()
    wait_until(lambda: json.loads(fetch(url))["data"]["result"], "the shadow page", 300, 1)
    print(f"\nThe shadow page came after {time.monotonic() - began:.0f} s.")


def pages(pager):
    return [
        alert for sent in pager.received for alert in sent.body["alerts"] if alert["labels"]["severity"] != "warning"
    ]


def await_the_true_page(pager):
    began = time.monotonic()
    [page] = wait_until(lambda: pages(pager), "the page", 180)
    print(f"\nThe page came after {time.monotonic() - began:.0f} s.\n{page['annotations']['summary']}")
    assert (page["labels"]["alertname"], page["annotations"]["suspect_ranks"]) == ("NcclJobStalled", "2")
    assert "in upload_metrics" in page["annotations"]["description"]
