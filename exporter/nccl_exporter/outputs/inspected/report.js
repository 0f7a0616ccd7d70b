"use strict";
const byId = (id) => document.getElementById(id);
const cells = [...document.querySelectorAll("#grid [role=gridcell]")];

/** The cells that a search names: by rank, as in "9001", "9,001" or "rank 9001", or else by node or pod. */
function cellsNamed(text, { partly }) {
  const number = /^(?:rank\s*)?(\d[\d,]*)$/.exec(text);
  if (number) return [byId(`r${Number(number[1].replaceAll(",", ""))}`)].filter(Boolean);
  const where = (matches) =>
    cells.filter((cell) =>
      [cell.parentElement.dataset.node, cell.dataset.pod].some((name) => name && matches(name.toLowerCase())),
    );
  const whole = where((name) => name === text);
  return whole.length || !partly ? whole : where((name) => name.includes(text));
}

const typedIn = (input) => input.value.trim().toLowerCase();
const rankOf = (cell) => Number(cell.id.slice(1));

function setUpGrid(grid) {
  const detail = byId("rank-detail");
  const nodes = [...grid.querySelectorAll("[data-node]")];
  let chosen = null;

  function choose(cell, scrolls = true) {
    if (cell?.role !== "gridcell") return;
    chosen?.removeAttribute("aria-selected");
    chosen = cell;
    cell.setAttribute("aria-selected", "true");
    grid.setAttribute("aria-activedescendant", cell.id);
    const waits = (cell.dataset.waits?.split(" ") ?? []).map((index) => byId(`w${index}`).content.cloneNode(true));
    detail.replaceChildren(cell.title, ...waits);
    if (scrolls) cell.scrollIntoView({ block: "nearest" });
  }

  // A node's first child is its name.
  const firstOf = (node) => node?.children[1];

  function linesAway(lines) {
    const node = chosen.parentElement;
    const perLine = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const other = nodes[Math.min(Math.max(nodes.indexOf(node) + lines * perLine, 0), nodes.length - 1)];
    return other.children[[...node.children].indexOf(chosen)] ?? other.lastElementChild;
  }

  const moves = {
    ArrowRight: () => cells[cells.indexOf(chosen) + 1],
    ArrowLeft: () => cells[cells.indexOf(chosen) - 1],
    ArrowDown: () => linesAway(1),
    ArrowUp: () => linesAway(-1),
    PageDown: () => linesAway(5),
    PageUp: () => linesAway(-5),
    Home: () => firstOf(nodes[0]),
    End: () => cells.at(-1),
  };
  grid.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(moves, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(moves[event.key]());
  });
  grid.addEventListener("click", (event) => choose(event.target));
  document.addEventListener("click", (event) => {
    const target = event.target.closest("a[href^='#r']")?.getAttribute("href");
    const cell = target && byId(target.slice(1));
    if (cell?.role !== "gridcell") return;
    event.preventDefault();
    choose(cell);
    grid.focus({ preventScroll: true });
    detail.scrollIntoView({ block: "nearest" });
  });
  byId("find").addEventListener("input", (event) => {
    const text = typedIn(event.target);
    if (!text) return;
    const [cell] = cellsNamed(text, { partly: true });
    if (cell) choose(cell);
    else detail.textContent = "No such rank, node or pod is in sight.";
  });
  choose(grid.querySelector("i.suspect") ?? moves.Home(), false);
}

function setUpTree(tree) {
  const branches = [...tree.querySelectorAll("[data-ranks]")];
  const wereOpen = branches.map((branch) => branch.open);
  const holdsAny = (branch, ranks) =>
    branch.dataset.ranks.split(",").some((span) => {
      const [first, last = first] = span.split("-").map(Number);
      return ranks.some((rank) => first <= rank && rank <= last);
    });

  function search(text) {
    const ranks = text === "" ? [] : cellsNamed(text, { partly: false }).map(rankOf);
    const shown = new Set();
    let found = 0;
    for (const branch of branches) {
      let matches = ranks.length > 0 && holdsAny(branch, ranks);
      for (const frame of branch.querySelector("ol").children) {
        const isMatch = text !== "" && frame.textContent.toLowerCase().includes(text);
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

  byId("search").addEventListener("input", (event) => search(typedIn(event.target)));
  byId("unfold").addEventListener("click", () => branches.forEach((branch) => (branch.open = true)));
  byId("fold").addEventListener("click", () => branches.forEach((branch) => (branch.open = false)));
}

if (cells.length) setUpGrid(byId("grid"));
if (byId("tree")) setUpTree(byId("tree"));
// A phone shows only a corner of the graph.
if (byId("as-table") && matchMedia("(max-width: 40rem)").matches) byId("as-table").open = true;
