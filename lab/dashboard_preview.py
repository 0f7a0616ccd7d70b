"""Plays a job that straggles and then stalls, and draws each dashboard with Grafana's components into a PNG."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from rich.console import Console

from lab.dashboards import FOLDER, load_dashboards, panels_of
from lab.live_job import LiveJob
from lab.toolchain import find_program

BUNDLE = FOLDER.parent / "preview/build"
WIDTH, GRID_ROW_PIXELS = 1600, 38


def write_page(visit, path):
    titles = [panel["title"] for panel in panels_of(visit.board)]
    results = {title: [answer.series for answer in visit.panel(title)] for title in titles}
    given = {"board": visit.board, "results": results, "start": visit.start, "end": visit.end, "step": visit.step}
    script = json.dumps(given | {"width": WIDTH}).replace("<", "\\u003c")
    path.write_text(
        f'<!doctype html><meta charset=utf-8><link rel=stylesheet href="{BUNDLE}/app.css"><div id=page></div>'
        f'<script>window.INPUT = {script}</script><script src="{BUNDLE}/app.js"></script>'
    )


def photograph(page, board):
    rows = max(panel["gridPos"]["y"] + panel["gridPos"]["h"] for panel in board["panels"])
    size = f"--window-size={WIDTH},{rows * GRID_ROW_PIXELS + 100}"
    # Chromium refuses to start its sandbox as root. The page is our own, and local.
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"]
    shot = ["--virtual-time-budget=5000", "--lang=en-US", f"--screenshot={page.with_suffix('.png')}"]
    subprocess.run([find_program("chromium"), *flags, size, *shot, page.as_uri()], check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the pictures go")
    parser.add_argument("--seconds", type=int, default=90, help="length of each phase")
    arguments = parser.parse_args()
    if not (BUNDLE / "app.js").exists() or not find_program("chromium"):
        parser.error("needs Chromium, and `npm install --legacy-peer-deps && npm run build` in grafana/preview")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with Console().status("Playing the job"), tempfile.TemporaryDirectory() as scratch, LiveJob(Path(scratch)) as live:
        live.play(arguments.seconds)
        live.straggle()
        live.play(arguments.seconds)
        live.hang()
        live.break_the_node()
        live.play(arguments.seconds)
        for uid in load_dashboards():
            write_page(live.visit(uid), folder / f"{uid}.html")
    for uid, board in load_dashboards().items():
        photograph(folder / f"{uid}.html", board)


if __name__ == "__main__":
    main()
