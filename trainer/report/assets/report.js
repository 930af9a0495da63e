"use strict";

const FOLDED_ROWS = 20;
const FOLDED_BLOCKS = 8;
const PAPER_WIDTH = 700;

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const numeric = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : !numeric;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const compare = (...rows) => {
    const [first, second] = rows.map((row) => row.cells[heading.cellIndex]);
    if (!first.textContent || !second.textContent) return !first.textContent - !second.textContent;
    const order = numeric && first.dataset.value && second.dataset.value
      ? first.dataset.value - second.dataset.value
      : first.textContent.localeCompare(second.textContent, undefined, { numeric: true });
    return ascending ? order : -order;
  };
  body.append(...[...body.rows].sort(compare));
  fold(heading.closest(".rows"));
}

// A table has columns if they all fit. No table scrolls inside the page, where a reader would miss its end.
function fit(part, width = part.clientWidth) {
  part.classList.remove("stacked");
  part.classList.add("measured");
  const narrowest = part.querySelector("table").offsetWidth;
  part.classList.remove("measured");
  part.classList.toggle("stacked", narrowest > width);
}

// A long table shows its first rows, any that are marked, and a button for the rest.
function fold(part) {
  const rows = [...part.querySelector("tbody").rows];
  const shown = part.classList.contains("stacked") ? FOLDED_BLOCKS : FOLDED_ROWS;
  const folded = !part.dataset.unfolded && rows.length > 1.5 * shown;
  rows.forEach((row, index) => row.classList.toggle("folded", folded && index >= shown && !row.querySelector(".worst")));
  part.querySelector(".unfold")?.remove();
  if (!folded) return;
  const button = Object.assign(document.createElement("button"), { className: "unfold", textContent: `Show all ${rows.length} rows` });
  button.addEventListener("click", () => {
    part.dataset.unfolded = true;
    fold(part);
  });
  part.append(button);
}

function arrangeTables() {
  const parts = [...document.querySelectorAll(".rows")].filter((part) => part.clientWidth);
  parts.forEach((part) => fit(part));
  parts.forEach(fold);
  for (const nav of document.querySelectorAll("nav")) nav.parentNode.style.setProperty("--nav", `${nav.offsetHeight}px`);
}

function prepareForPaper() {
  document.querySelectorAll("details").forEach((details) => (details.open = true));
  document.querySelectorAll(".rows").forEach((part) => fit(part, PAPER_WIDTH));
}

function selectTab(chosen) {
  const panels = chosen.closest(".models").querySelectorAll(".model");
  [...chosen.parentNode.children].forEach((tab, index) => {
    tab.setAttribute("aria-selected", tab === chosen);
    panels[index].hidden = tab !== chosen;
  });
  arrangeTables();
}

document.querySelectorAll("th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
document.querySelectorAll("[role=tab]").forEach((tab) => tab.addEventListener("click", () => selectTab(tab)));
addEventListener("resize", arrangeTables);
addEventListener("beforeprint", prepareForPaper);
addEventListener("afterprint", arrangeTables);
arrangeTables();
