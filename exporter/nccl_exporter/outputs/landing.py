"""The landing page. Elements are built as a tree, so text from a job is always escaped."""

from xml.etree.ElementTree import Element, SubElement, tostring

from nccl_exporter.outputs.summary import RANK_COLUMNS, JobSummary, NodeSummary

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-bottom: 0; overflow-wrap: anywhere }
nav a { margin-right: 1rem }
table { border-collapse: collapse }
th, td { text-align: left; padding: .2rem 1.2rem .2rem .4rem; border-bottom: 1px solid #8884 }
.alarm { font-weight: 600; background: #e8590c33 }
.note { opacity: .75 }
"""


def _add(parent: Element, tag: str, text: str = "", style: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {**attributes, "class": style} if style else attributes)
    element.text = text
    return element


def _add_row(table: Element, cells: tuple[str, ...], tag: str = "td", *, is_alarm: bool = False) -> None:
    row = _add(table, "tr", style="alarm" if is_alarm else "")
    for cell in cells:
        _add(row, tag, cell)


def landing_page(summary: NodeSummary) -> bytes:
    html = Element("html", lang="en")
    head, body = _add(html, "head"), _add(html, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", f"nccl-exporter on {summary.node}")
    _add(head, "style", _STYLE)
    _add(body, "h1", f"nccl-exporter {summary.version} on {summary.node}")
    links = _add(body, "nav")
    for route in ("metrics", "status", "healthz"):
        _add(links, "a", f"/{route}", href=route)
    for job in sorted(summary.jobs, key=lambda job: not job.stalled):
        _add_job(body, job)
    if not summary.jobs:
        _add(body, "p", "No training job is in sight on this node. `nccl-exporter doctor` tells what can be seen.")
    _add(body, "h2", "Collectors")
    table = _add(body, "table")
    for each in summary.collectors:
        health = "up" if each.up else "down" if each.expected else "absent"
        _add_row(table, (each.name, health, each.detail), is_alarm=health == "down")
    return b"<!doctype html>" + tostring(html, encoding="unicode", method="html").encode(errors="replace")


def _add_job(body: Element, job: JobSummary) -> None:
    _add(body, "h2", job.title)
    _add(body, "p", job.heading, "alarm" if job.stalled else "")
    if job.ranks:
        table = _add(body, "table")
        _add_row(table, RANK_COLUMNS, "th")
        for rank in job.ranks:
            _add_row(table, rank.cells(), is_alarm=rank.suspect)
    for notice, is_alarm in job.notices():
        _add(body, "p", notice, "alarm" if is_alarm else "note")
