// A report's right and wrong examples, each on a card.

const CONCEPTS_SHOWN = 3; // of the likeliest, of the least likely, and of the other mistaken ones
const MOST_BUTTONS = 6; // with short words; other choices are a menu

function zoom(example, map) {
  const dialog = element("dialog", "zoom", picture(example, map), legend(map), element("p", "", breakable(example.name)));
  dialog.append(button("Close", () => {}));
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

class Card {
  constructor(current) {
    const { cases, example } = current;
    Object.assign(this, { current, example, concepts: cases.concepts, expanded: false, mapped: null });
    this.summary = element("div", "summary");
    this.legend = element("div", "");
    this.list = element("div", "concept-list");
    const truth = element("div", "truth", "True class: ", breakable(cases.classes[example.label]));
    const notice = cases.replay && !current.predict ? [element("p", "notice", CANNOT_REPLAY)] : [];
    this.node = element("article", "card", truth, this.summary, this.legend, ...notice, this.list, this.actions());
    this.node.dataset.name = example.name;
    this.listConcepts();
  }

  actions() {
    const { current } = this;
    const row = element("div", "actions");
    const correctAll = () => {
      const truths = this.concepts.map((concept, place) => [place, valueIn(concept, current.truth)]);
      current.correct(new Map(truths.filter(([, value]) => !Number.isNaN(value))));
      this.listConcepts();
    };
    const reset = () => {
      current.correct(new Map());
      this.mapped = null;
      this.listConcepts();
    };
    if (current.predict) row.append(button("Correct all", correctAll));
    if (current.predict || this.example.maps) row.append(button("Reset", reset));
    if (this.shownConcepts().length < this.concepts.length) {
      const all = `Show all ${this.concepts.length}`;
      const toggle = button(all, () => {
        this.expanded = !this.expanded;
        toggle.textContent = this.expanded ? "Show fewer" : all;
        this.listConcepts();
      });
      row.append(toggle);
    }
    row.append(breakable(this.example.name));
    return row;
  }

  // In the data's order. A concept that is set always shows, since it acts.
  shownConcepts() {
    const { current } = this;
    const all = [...this.concepts.keys()];
    if (this.expanded || all.length <= 5 * CONCEPTS_SHOWN) return all;
    const order = descending(this.concepts.map(({ columns }) => highest(columns.map((column) => current.before.values[column]))));
    const mistakes = order.slice(CONCEPTS_SHOWN, -CONCEPTS_SHOWN).filter((place) => current.mistaken(place));
    const chosen = [order.slice(0, CONCEPTS_SHOWN), mistakes.slice(0, CONCEPTS_SHOWN), order.slice(-CONCEPTS_SHOWN)].flat();
    return all.filter((place) => chosen.includes(place) || current.corrections.has(place) || place === this.mapped);
  }

  listConcepts() {
    const headings = ["concept", "predicted", "true", ...(this.current.predict ? ["set to"] : [])];
    const head = element("div", "concept head", ...headings.map((text) => element("span", "", text)));
    this.rows = this.shownConcepts().map((place) => {
      const showMap = () => {
        this.mapped = this.mapped === place ? null : place;
        this.update();
      };
      return conceptRow(this.current, place, this.current.predict && this.control(place), showMap);
    });
    this.list.replaceChildren(head, ...this.rows.map(({ node }) => node));
    this.update();
  }

  control(place) {
    const { name, kind } = this.concepts[place];
    const options = optionsOf(this.concepts[place]);
    const change = (value) => {
      this.current.set(place, value);
      this.update();
    };
    if (!options) return numberControl(name, change);
    return (kind !== "categorical" && options.length <= MOST_BUTTONS ? buttonsControl : menuControl)(name, options, change);
  }

  update() {
    const { current, example } = this;
    const map = current.map(this.mapped);
    const frame = example.image ? button(picture(example, map), () => zoom(example, map)) : element("div", "no-image", "no image");
    if (example.image) frame.setAttribute("aria-label", "Zoom");
    this.summary.replaceChildren(element("div", "frame", frame), element("div", "guesses", ...guesses(current, example.label)));
    this.legend.replaceChildren(legend(map));
    for (const row of this.rows) row.update(this.mapped);
  }
}

function fillGallery(holder) {
  const cases = JSON.parse(holder.nextElementSibling.textContent);
  const cards = cases.examples.map((_, index) => new Card(new Case(cases, index)));
  for (const [heading, right] of [["Wrong answers", false], ["Right answers", true]]) {
    const nodes = cards.filter((card) => card.example.right === right).map((card) => card.node);
    if (nodes.length) holder.append(element("h3", "", heading), element("div", "cards", ...nodes));
  }
}

// A gallery is filled when its tab is first shown, since each card checks its replay.
for (const holder of document.querySelectorAll(".gallery")) {
  const panel = holder.closest(".model");
  const fillIfShown = () => panel.hidden || holder.querySelector(".card") || fillGallery(holder);
  new MutationObserver(fillIfShown).observe(panel, { attributeFilter: ["hidden"] });
  fillIfShown();
}
