"use strict";
const byId = (id) => document.getElementById(id);

function setUpGrid(grid) {
  const detail = byId("rank-detail");
  let chosen = null;

  function choose(cell, scrolls = true) {
    if (cell?.role !== "gridcell") return;
    chosen?.removeAttribute("aria-selected");
    chosen = cell;
    cell.setAttribute("aria-selected", "true");
    grid.setAttribute("aria-activedescendant", cell.id);
    detail.textContent = cell.title;
    if (scrolls) cell.scrollIntoView({ block: "nearest" });
  }

  // A node's first child is its name.
  const firstOf = (node) => node?.children[1];

  function linesAway(lines) {
    const nodes = [...grid.children];
    const node = chosen.parentElement;
    const perLine = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const other = nodes[Math.min(Math.max(nodes.indexOf(node) + lines * perLine, 0), nodes.length - 1)];
    return other.children[[...node.children].indexOf(chosen)] ?? other.lastElementChild;
  }

  const moves = {
    ArrowRight: () => chosen.nextElementSibling ?? firstOf(chosen.parentElement.nextElementSibling),
    ArrowLeft: () =>
      chosen === firstOf(chosen.parentElement)
        ? chosen.parentElement.previousElementSibling?.lastElementChild
        : chosen.previousElementSibling,
    ArrowDown: () => linesAway(1),
    ArrowUp: () => linesAway(-1),
    PageDown: () => linesAway(5),
    PageUp: () => linesAway(-5),
    Home: () => firstOf(grid.firstElementChild),
    End: () => grid.lastElementChild.lastElementChild,
  };
  grid.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(moves[event.key]());
  });
  grid.addEventListener("click", (event) => choose(event.target));
  byId("find").addEventListener("input", (event) => {
    const text = event.target.value.trim().replace(/^rank\s*/i, "");
    if (!text) return;
    const named = [...grid.children].filter((node) => node.firstElementChild.textContent.includes(text));
    const node = named.find((each) => each.firstElementChild.textContent === text) ?? named[0];
    const cell = /^\d+$/.test(text) ? byId(`r${Number(text)}`) : firstOf(node);
    if (cell) choose(cell);
    else detail.textContent = "No such rank or node is in sight.";
  });
  choose(grid.querySelector("i.suspect") ?? moves.Home(), false);
}

function setUpTree(tree) {
  const branches = [...tree.querySelectorAll("details")];
  const wereOpen = branches.map((branch) => branch.open);
  const holds = (branch, rank) =>
    branch.dataset.ranks.split(",").some((span) => {
      const [first, last = first] = span.split("-").map(Number);
      return first <= rank && rank <= last;
    });

  function search(text) {
    const rank = /^rank\s*(\d+)$/.exec(text);
    const shown = new Set();
    let found = 0;
    for (const branch of branches) {
      let matches = rank !== null && holds(branch, Number(rank[1]));
      for (const frame of branch.querySelector("ol").children) {
        const isMatch = text !== "" && rank === null && frame.textContent.toLowerCase().includes(text);
        frame.classList.toggle("match", isMatch);
        matches ||= isMatch;
      }
      found += matches;
      for (let at = branch; matches && at !== tree; at = at.parentElement) shown.add(at);
    }
    branches.forEach((branch, index) => {
      branch.hidden = text !== "" && !shown.has(branch);
      branch.open = text === "" ? wereOpen[index] : shown.has(branch);
    });
    byId("matches").textContent = text === "" ? "" : `Found in ${found} of ${branches.length} branches.`;
  }

  byId("search").addEventListener("input", (event) => search(event.target.value.trim().toLowerCase()));
  byId("unfold").addEventListener("click", () => branches.forEach((branch) => (branch.open = true)));
  byId("fold").addEventListener("click", () => branches.forEach((branch) => (branch.open = false)));
}

if (byId("grid")) setUpGrid(byId("grid"));
if (byId("tree")) setUpTree(byId("tree"));
