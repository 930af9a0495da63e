// A review: one case at a time, with the expert's work kept in the browser until it is saved as a file.

const ASKED_FIRST = 3; // concepts, by their worth; the others follow in the data's order
const MOST_BUTTONS = 10; // more choices are a menu
const SHORT_WORD = 10; // letters; longer values do not fit beside their concept's name
const LABEL = "label"; // the class, beside the concepts' places

// Text that a spreadsheet would run as a formula, or turn into a truth value, a number or a date.
const FRAGILE = [
  /^\s*[=+\-@']/,
  /^(true|false)$/i,
  /^(?!(0|[1-9]\d{0,8})$)[\s$€£(.]*\d[\d\s.,:/%$€£)e+-]*([ap]m)?$/i,
  /^(?=.*\d)[\d ./-]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\d ,./-]*$/i,
];

function csvCell(value) {
  // With just three decimals, a point could be taken to mark thousands.
  if (typeof value === "number") return String(value).replace(/^-?[1-9]\d{0,2}\.\d{3}$/, "$&0");
  const text = FRAGILE.some((pattern) => pattern.test(value)) ? `'${value}` : value;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// No is 0, and words count from 1. Where a choice is a digit, that is its key, and the others get letters.
function keysOf({ kind }, choices) {
  const isDigit = ({ text }) => /^\d$/.test(text);
  const spare = [...(kind === "binary" ? "01" : choices.some(isDigit) ? "qwetyuopad" : "1234567890")];
  return choices.map((choice) => (choice.value === UNKNOWN || isDigit(choice) ? choice.text : spare.shift()));
}

// What the expert has set, by case and concept; which cases are done; and what the last saved file held.
class Work {
  constructor(key) {
    Object.assign(this, { key, cells: {}, done: {}, saved: "{}", last: null, kept: true });
    this.load();
  }

  load() {
    this.withStorage(() => this.kept && Object.assign(this, JSON.parse(localStorage.getItem(this.key))));
  }

  store() {
    const { cells, done, saved, last } = this;
    this.withStorage(() => localStorage.setItem(this.key, JSON.stringify({ cells, done, saved, last })));
  }

  withStorage(action) {
    try {
      action();
    } catch {
      this.kept = false;
    }
  }

  set(index, place, value) {
    const cells = (this.cells[index] ??= {});
    if (value === undefined) delete cells[place];
    else cells[place] = value;
    if (!Object.keys(cells).length) delete this.cells[index];
  }

  get unsaved() {
    return JSON.stringify(this.cells) !== this.saved;
  }
}

class Review {
  constructor(cases) {
    Object.assign(this, { cases, work: new Work(`conceptry-review-${cases.id}`), viewer: new Viewer() });
    this.links = cases.examples.map((_, index) => button(String(index + 1), () => this.go(index)));
    byId("cases").append(...this.links);
    const actions = {
      previous: () => this.go(this.index - 1),
      next: () => this.go(this.index + 1),
      done: () => this.finish(),
      save: () => this.save(),
      help: () => byId("guide").showModal(),
      erase: () => this.erase(),
    };
    for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
    // A click leaves the keyboard where it was, so that Enter does not press that button again.
    addEventListener("mousedown", (event) => event.target.closest?.("button") && event.preventDefault());
    addEventListener("keydown", (event) => this.press(event));
    addEventListener("popstate", () => this.open());
    addEventListener("beforeunload", (event) => !this.work.kept && this.work.unsaved && event.preventDefault());
    // Another tab may have the same review open, also while this one is behind the Back button.
    const refresh = () => {
      this.work.load();
      this.restore();
    };
    addEventListener("storage", refresh);
    addEventListener("pageshow", refresh);
    const isNew = this.work.last === null;
    this.open();
    if (isNew) actions.help();
  }

  // The address names the case, so Back returns to the one before.
  go(index) {
    if (!(index in this.cases.examples) || index === this.index) return;
    history.pushState(null, "", `#${index + 1}`);
    this.open();
  }

  open() {
    this.work.load();
    const named = Number(location.hash.slice(1)) - 1;
    this.index = this.work.last = named in this.cases.examples ? named : (this.work.last ?? 0);
    if (named !== this.index) history.replaceState(null, "", `#${this.index + 1}`);
    this.work.store();
    Object.assign(this, { current: new Case(this.cases, this.index), mapped: null });
    const first = this.current.example.asked.slice(0, ASKED_FIRST);
    const others = [...this.cases.concepts.keys()].filter((place) => !first.includes(place));
    this.rows = [...first, ...others, LABEL].map((place) => this.row(place));
    const section = (title, rows) => (rows.length ? [element("h3", "", title), ...rows.map(({ node }) => node)] : []);
    byId("questions").replaceChildren(
      ...section("Most worth checking", this.rows.slice(0, first.length)),
      ...section("Other concepts", this.rows.slice(first.length, -1)),
      this.rows.at(-1).node,
    );
    this.restore();
    this.activate(0, false);
    byId("questions").scrollTop = 0;
    scrollTo(0, 0);
    const link = this.links[this.index];
    byId("cases").scrollLeft = link.offsetLeft - (byId("cases").clientWidth - link.offsetWidth) / 2;
  }

  restore() {
    const cells = Object.entries(this.work.cells[this.index] ?? {}).filter(([place]) => place !== LABEL);
    this.current.correct(new Map(cells.map(([place, value]) => [Number(place), value])));
    this.update();
  }

  row(place) {
    const { current, cases } = this;
    const concept = cases.concepts[place] ?? { name: "class", kind: "categorical", values: cases.classes };
    const options = optionsOf(concept);
    const change = (value) => this.set(place, value);
    const mayBeUnknown = options && place !== LABEL && !concept.values.some((word) => word.toLowerCase() === UNKNOWN);
    const choices = mayBeUnknown ? [...options, { text: "?", value: UNKNOWN }] : options;
    const make = options?.length <= MOST_BUTTONS ? buttonsControl : menuControl;
    const control = options ? make(concept.name, choices, change) : numberControl(concept.name, change);
    const row = place === LABEL ? this.classRow(control) : conceptRow(current, place, control, () => this.toggleMap(place));
    const keys = control.buttons ? keysOf(concept, choices) : [];
    control.buttons?.forEach((made, index) => {
      if (keys[index] !== choices[index].text) made.dataset.key = keys[index];
      if (choices[index].value === UNKNOWN) Object.assign(made, { className: "unknown", title: "The image does not show it" });
    });
    row.node.tabIndex = -1;
    row.node.classList.toggle("wordy", place !== LABEL && concept.values.some((word) => word.length > SHORT_WORD));
    const position = () => this.rows.findIndex((other) => other.node === row.node);
    row.node.addEventListener("click", (event) => event.detail && this.activate(position()));
    row.node.addEventListener("focusin", () => this.markActive(position()));
    return { ...row, place, control, choices, keys };
  }

  classRow(control) {
    const { label } = this.current.example;
    const stored = element("span", "stored", ...(label === null ? [] : [breakable(this.cases.classes[label])]));
    const node = element("div", "concept label", element("span", "name", "class"), stored, control.node);
    const update = () => {
      const value = this.work.cells[this.index]?.[LABEL];
      node.classList.toggle("set", value !== undefined);
      control.show(value);
    };
    return { node, update };
  }

  // The model's own choice: as it now stands, or for a concept that is set, as it was at first.
  suggestion(place) {
    const { current } = this;
    if (place === LABEL) return current.now.answer;
    const concept = this.cases.concepts[place];
    const { values } = current.corrections.has(place) ? current.before : current.now;
    return nearestOption(concept, valueIn(concept, values))?.value;
  }

  markActive(position) {
    this.active = position;
    this.rows.forEach(({ node }, other) => node.classList.toggle("active", other === position));
  }

  activate(position, reveal = true) {
    this.markActive(Math.max(0, Math.min(this.rows.length - 1, position)));
    const { node, control } = this.rows[this.active];
    (control.field ?? node).focus({ preventScroll: true });
    if (reveal) node.scrollIntoView({ block: "nearest" });
  }

  set(place, value) {
    this.work.set(this.index, place, value);
    this.work.store();
    this.restore();
  }

  toggleMap(place) {
    this.mapped = this.mapped === place ? null : place;
    this.update();
  }

  finish() {
    if (!this.rows.every(({ control }) => control.field?.reportValidity() ?? true)) return;
    this.work.done[this.index] = true;
    this.work.store();
    const left = [...this.links.keys()].filter((index) => !this.work.done[index]);
    if (left.length) return this.go(left.find((index) => index > this.index) ?? left[0]);
    this.update();
    byId("save").focus();
  }

  erase() {
    if (!confirm("Erase every value that you have set in this review? Files that you saved are not touched.")) return;
    Object.assign(this.work, { cells: {}, done: {}, saved: "{}" }).store();
    this.restore();
  }

  save() {
    const { concepts, classes, examples } = this.cases;
    const rows = Object.entries(this.work.cells).flatMap(([index, cells]) =>
      Object.entries(cells).map(([place, value]) => {
        const { name, values } = concepts[place] ?? { name: LABEL, values: classes };
        return [examples[index].name, name, values[value] ?? value];
      }),
    );
    const lines = [["image", "concept", "value"], ...rows].map((row) => `${row.map(csvCell).join(",")}\r\n`);
    // The byte order mark makes Excel read UTF-8.
    const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
    Object.assign(element("a", ""), { href, download: "corrections.csv" }).click();
    this.work.saved = JSON.stringify(this.work.cells);
    this.work.store();
    this.update();
  }

  press(event) {
    const { key, target } = event;
    if (byId("guide").open || event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("button") && [" ", "Enter"].includes(key)) return;
    if (target.matches("[type=range]") && key.startsWith("Arrow")) return;
    const { place, choices, keys } = this.rows[this.active];
    const choose = (value) => () => {
      if (value === undefined || event.repeat) return;
      this.set(place, value);
      this.activate(this.active + 1);
    };
    const click = (id) => () => byId(id).click();
    const inText = {
      ArrowUp: () => this.activate(this.active - 1),
      ArrowDown: () => this.activate(this.active + 1),
      Enter: () => event.repeat || this.finish(),
    };
    const withdraw = () => this.set(place, undefined);
    const inMenu = { ...inText, ArrowLeft: click("previous"), ArrowRight: click("next"), Delete: withdraw, Backspace: withdraw };
    const elsewhere = {
      ...inMenu,
      ...Object.fromEntries(keys.map((name, index) => [name, choose(choices[index].value)])),
      " ": choose(this.suggestion(place)),
      "+": click("zoom-in"),
      "=": click("zoom-in"),
      "-": click("zoom-out"),
      r: click("fit"),
      i: click("invert"),
      s: click("save"),
      h: click("help"),
      m: () => this.toggleMap(place),
      c: () => this.activate(this.rows.length - 1),
    };
    const actions = target.matches("[type=text]") ? inText : target.matches("select") ? inMenu : elsewhere;
    const action = actions[key.length === 1 ? key.toLowerCase() : key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  update() {
    const { current } = this;
    this.viewer.show(current.example, current.map(this.mapped));
    for (const { place, control, choices, update } of this.rows) {
      update(this.mapped);
      const suggested = this.suggestion(place);
      control.buttons?.forEach((made, index) => made.classList.toggle("suggested", choices[index].value === suggested));
    }
    this.showAnswer();
    this.showProgress();
  }

  showAnswer() {
    const { current, cases } = this;
    const [now, before] = [current.now, current.before].map((state) => cases.classes[state.answer]);
    const change = now === before ? [] : [element("span", "changed", "was ", breakable(before))];
    byId("answer").replaceChildren(
      element("h2", "", `Case ${this.index + 1} of ${this.links.length}`, element("small", "", breakable(current.example.name))),
      element("p", "verdict", "Model: ", element("strong", "", breakable(now)), ...change),
      element("div", cases.classes.length > CLASSES_THAT_FIT ? "guesses ranked" : "guesses", ...guesses(current)),
      ...(current.predict ? [] : [element("p", "notice", `${CANNOT_REPLAY} What you set is saved all the same.`)]),
    );
  }

  showProgress() {
    const { work, links } = this;
    links.forEach((link, index) => {
      const state = work.done[index] ? "done" : work.cells[index] ? "begun" : "left";
      link.className = state;
      link.tabIndex = index === this.index ? 0 : -1;
      link.setAttribute("aria-label", `Case ${index + 1}, ${state}`);
      link.setAttribute("aria-current", index === this.index);
    });
    const done = Object.keys(work.done).length;
    const cells = total(Object.values(work.cells).map((ofCase) => Object.keys(ofCase).length));
    byId("progress").textContent = `${done} done, ${links.length - done} left · ${cells} ${cells === 1 ? "value" : "values"} set`;
    byId("unsaved").textContent = work.unsaved ? "Not saved yet" : cells ? "Saved" : "";
    byId("unsaved").className = work.unsaved ? "pending" : "";
    byId("no-storage").hidden = work.kept;
    byId("save").disabled = !cells;
    byId("erase").disabled = !cells && !done;
    byId("previous").disabled = this.index === 0;
    byId("next").disabled = this.index === links.length - 1;
    byId("done").disabled = done === links.length;
    byId("done").replaceChildren(...(done === links.length ? ["All done: save the file"] : ["Done, next case", element("kbd", "", "Enter")]));
  }
}

new Review(JSON.parse(byId("review").textContent));
