"""The Runbooks dashboard: docs/runbooks.md, an entry to a panel, so that an alert's link opens with no more set-up."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.builders import text
from grafana_foundation_sdk.models.dashboard import Dashboard
from grafana_foundation_sdk.models.text import TextMode

from rules.templates import runbook_panel

SOURCE = Path(__file__).parents[1] / "docs/runbooks.md"
_LINK = re.compile(r"\[([^]]+)\]\(([\w-]+\.md)?(#[\w-]+)?\)")


def build() -> Dashboard:
    _, *parts = re.split(r"^## (\w+)\n", SOURCE.read_text(), flags=re.MULTILINE)
    entries = dict(zip(parts[::2], parts[1::2], strict=True))
    panel_of_anchor = {f"#{alert.lower()}": runbook_panel(alert) for alert in entries}

    def relink(link: re.Match[str]) -> str:
        words, page, anchor = link.groups()
        return f"{words} (docs/{page})" if page else f"[{words}](/d/nccl-runbooks?viewPanel={panel_of_anchor[anchor]})"

    page = builders.Dashboard("NCCL / Runbooks").uid("nccl-runbooks").tags(["nccl-exporter"]).readonly()
    page.description("What each alert means, and what to do.")
    for alert, entry in entries.items():
        panel = text.Panel().id(runbook_panel(alert)).title(alert).mode(TextMode.MARKDOWN)
        page.with_panel(panel.content(_LINK.sub(relink, entry.strip())).span(24).height(2 + entry.count("\n") * 2 // 3))
    return page.build()
