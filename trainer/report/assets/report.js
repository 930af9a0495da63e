"use strict";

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
    const order = numeric
      ? first.dataset.value - second.dataset.value
      : first.textContent.localeCompare(second.textContent, undefined, { numeric: true });
    return ascending ? order : -order;
  };
  body.append(...[...body.rows].sort(compare));
}

function selectTab(chosen) {
  const panels = chosen.closest(".models").querySelectorAll(".model");
  [...chosen.parentNode.children].forEach((tab, index) => {
    tab.setAttribute("aria-selected", tab === chosen);
    panels[index].hidden = tab !== chosen;
  });
}

document.querySelectorAll("th").forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
document.querySelectorAll("[role=tab]").forEach((tab) => tab.addEventListener("click", () => selectTab(tab)));
