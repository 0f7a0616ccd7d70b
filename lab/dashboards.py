"""Runs a dashboard's queries against Prometheus, filling in variables the way Grafana does."""

import json
import math
import re
import time
from pathlib import Path
from typing import NamedTuple

from nccl_exporter.parsers.durations import parse_duration

FOLDER = Path(__file__).resolve().parents[1] / "grafana/dashboards"
VARIABLE = re.compile(r"\$(?:\{(?P<braced>[a-z_][^}:]*)(?::\w+)?\}|(?P<bare>[a-z_]\w*))")


def load_dashboards():
    """Those that query Prometheus."""
    boards = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]
    return {board["uid"]: board for board in boards if board["uid"] != "nccl-runbooks"}


def load_runbooks():
    return json.loads((FOLDER / "nccl-runbooks.json").read_text())


def panels_of(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def variables_in(text):
    return {found["braced"] or found["bare"] for found in VARIABLE.finditer(text)}


class Answer(NamedTuple):
    what: str
    series: list  # Prometheus's results, or a variable's values
    seconds: float


class Visit:
    """Opens a dashboard on a time range, with `chosen` in the link. Other variables take their defaults."""

    def __init__(self, prometheus, board, start, end, *, scrape_seconds=15, step=None, **chosen):
        self._prometheus, self.board, self.start, self.end = prometheus, board, start, end
        self.step = step or max(scrape_seconds, math.ceil((end - start) / panels_of(board)[0]["maxDataPoints"]))
        self._text = {
            "__range": f"{round(end - start)}s",
            "__range_s": str(round(end - start)),
            "__rate_interval": f"{max(4 * scrape_seconds, self.step + scrape_seconds)}s",
        }
        self.options = {}
        for variable in board["templating"]["list"]:
            if variable["type"] == "query":
                self._resolve(variable, chosen.pop(variable["name"], None))
        assert not chosen, f"no such variables: {chosen}"

    def panel(self, title):
        """One answer for each of the panel's queries."""
        (panel,) = [panel for panel in panels_of(self.board) if panel["title"] == title]
        interval = max(self.step, parse_duration(panel.get("interval", "1s")))
        self._text |= {"__interval": f"{math.ceil(interval)}s", "__interval_ms": str(math.ceil(interval) * 1000)}
        return [self._ask(f"{title} {t['refId']}", t["expr"], t.get("instant")) for t in panel["targets"]]

    def labels(self, title, label, query=0):
        return sorted(series["metric"].get(label, "") for series in self.panel(title)[query].series)

    def everything(self):
        yield from self.options.values()
        for marks in self.board.get("annotations", {}).get("list", ()):
            yield self._ask(f"annotation {marks['name']}", marks["expr"], instant=False)
        for panel in panels_of(self.board):
            yield from self.panel(panel["title"])

    def _fill(self, query):
        return VARIABLE.sub(lambda found: self._text[found["braced"] or found["bare"]], query)

    def _ask(self, what, query, instant):
        began = time.monotonic()
        if instant:
            data = self._prometheus.api("query", query=self._fill(query), time=self.end)
        else:
            span = {"start": self.start, "end": self.end, "step": self.step}
            data = self._prometheus.api("query_range", query=self._fill(query), **span)
        return Answer(what, data["result"], time.monotonic() - began)

    def _resolve(self, variable, choice):
        began = time.monotonic()
        values = sorted(set(self._values(variable)))
        self.options[variable["name"]] = Answer(f"variable {variable['name']}", values, time.monotonic() - began)
        if not variable.get("includeAll"):
            text = _quoted(next(iter(values), "") if choice is None else choice)
        elif choice is None and variable.get("allValue"):
            text = variable["allValue"]
        else:
            text = "(" + "|".join(_quoted(re.escape(one)) for one in (values if choice is None else [choice])) + ")"
        self._text[variable["name"]] = text

    def _values(self, variable):
        if found := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            span = {"match[]": self._fill(found[1]), "start": self.start, "end": self.end}
            return self._prometheus.api(f"label/{found[2]}/values", **span)
        # Grafana's pattern for this does not cross a line break either.
        query = re.fullmatch(r"query_result\((.+)\)", variable["query"])[1]
        results = self._ask("", query, instant=True).series
        lines = [",".join(f'{name}="{value}"' for name, value in series["metric"].items()) for series in results]
        return [re.search(variable["regex"].strip("/"), line)[1] for line in lines]


def _quoted(text):
    return text.replace("\\", "\\\\").replace('"', '\\"')
