// What the gallery and a review share: a case with its corrections, and the parts that show it.
// Names come from users' data, so they reach the page only as text nodes and attribute values.

const CLASSES_SHOWN = 3; // of the likeliest, unless all fit
const CLASSES_THAT_FIT = 5;
const UNKNOWN = "unknown"; // a correction that says that the image does not show the concept's value
const CANNOT_REPLAY = "This page cannot repeat the model's calculation, so the answer stays as it was before any correction.";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(text, action) {
  const made = element("button", "", text);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

// Lets a long name such as has_wing_color::blue wrap between its words.
function breakable(text) {
  const words = text.split(/(?<=[_:])(?![_:])/);
  return element("bdi", "", ...words.flatMap((word) => [word, document.createElement("wbr")]));
}

const brief = (value) => String(Math.abs(value) < 100 ? Number(value.toPrecision(3)) : Math.round(value));
const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

// What a person may choose, or null for a measurement. A categorical concept's value is its word's place.
function optionsOf({ kind, values, levels }) {
  if (kind === "binary") return ["no", "yes"].map((text, value) => ({ text, value }));
  if (kind === "categorical") return values.map((text, value) => ({ text, value }));
  return levels?.map((value) => ({ text: String(value), value })) ?? null;
}

// One concept's value, from those of all columns; NaN if it is not known.
function valueIn({ kind, columns, levels }, byColumn) {
  const values = columns.map((column) => byColumn[column]);
  if (Number.isNaN(values[0])) return NaN;
  if (kind === "categorical") return values.indexOf(highest(values));
  return levels ? Math.min(Math.max(values[0], levels[0]), levels.at(-1)) : values[0];
}

function nearestOption(concept, value) {
  return optionsOf(concept)?.reduce((best, option) => (Math.abs(option.value - value) < Math.abs(best.value - value) ? option : best));
}

function valueText(concept, value) {
  return optionsOf(concept)?.find((option) => option.value === value)?.text ?? brief(value);
}

// The model's word with its probability, or its number.
function readingText(concept, byColumn) {
  const value = valueIn(concept, byColumn);
  if (concept.kind === "categorical") return `${concept.values[value]} ${percent(byColumn[concept.columns[value]], 0)}`;
  if (concept.kind === "binary") return `${value > 0.5 ? "yes" : "no"} ${percent(Math.max(value, 1 - value), 0)}`;
  return concept.kind === "graded" ? value.toFixed(1).replace(/^-(0\.0)$/, "$1") : brief(value);
}

class Case {
  constructor(cases, index) {
    Object.assign(this, { cases, example: cases.examples[index], corrections: new Map() });
    this.truth = unpack(this.example.truth);
    const { probabilities, values, answer } = this.example;
    this.before = this.now = { probabilities: unpack(probabilities), values: unpack(values), answer, threshold: cases.threshold };
    this.predict = cases.replay && replayOf(cases.replay, index);
  }

  // `corrections` has values by the concepts' places.
  correct(corrections) {
    this.corrections = corrections;
    const [mask, values] = [0, 1].map(() => new Float32Array(this.truth.length));
    for (const [place, value] of corrections) {
      if (value === UNKNOWN) continue;
      const { kind, columns } = this.cases.concepts[place];
      columns.forEach((column, word) => {
        mask[column] = 1;
        values[column] = kind === "categorical" ? word === value : value;
      });
    }
    this.now = this.predict && mask.some(Boolean) ? this.predict(mask, values) : this.before;
  }

  // A value of undefined withdraws the correction.
  set(place, value) {
    const corrections = new Map(this.corrections).set(place, value);
    if (value === undefined) corrections.delete(place);
    this.correct(corrections);
  }

  mistaken(place) {
    const concept = this.cases.concepts[place];
    const [value, truth] = [this.now.values, this.truth].map((byColumn) => valueIn(concept, byColumn));
    if (concept.kind === "continuous" || Number.isNaN(truth)) return false;
    return optionsOf(concept) ? nearestOption(concept, value).value !== nearestOption(concept, truth).value : Math.abs(value - truth) > 0.5;
  }

  // The cells of a concept's map, and what they mean; or null.
  map(place) {
    const concept = this.cases.concepts[place];
    const word = concept?.columns.findIndex((column) => this.example.maps?.[column]) ?? -1;
    if (word < 0) return null;
    const cells = this.example.maps[concept.columns[word]];
    const value = { binary: "yes", categorical: concept.values[word] }[concept.kind];
    const [red, blue] = value === undefined ? ["raises it", "lowers it"] : ["speaks for it", "speaks against it"];
    const title = value === undefined ? concept.name : `${concept.name} = ${value}`;
    return { cells, title, red, blue: this.example.signed_maps && blue };
  }
}

// The whole picture, with a concept's map over the part that the model sees.
function picture(example, map) {
  const image = Object.assign(element("img", Math.max(...example.size) <= 64 ? "tiny" : ""), { src: example.image, alt: example.name, draggable: false });
  [image.width, image.height] = example.size;
  if (!map) return element("span", "picture", image);
  const canvas = Object.assign(element("canvas", ""), { width: map.cells[0].length, height: map.cells.length });
  const colours = map.cells.flat().flatMap((cell) => [...(cell > 0 ? [230, 30, 20] : [20, 90, 230]), 1.4 * Math.abs(cell)]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(colours), canvas.width), 0, 0);
  ["top", "left", "height", "width"].forEach((key, index) => (canvas.style[key] = `${100 * example.box[index]}%`));
  return element("span", "picture mapped", image, canvas);
}

function legend(map) {
  if (!map) return element("p", "map-legend");
  const keys = ["red", "blue"].filter((colour) => map[colour]).flatMap((colour) => [element("span", colour, map[colour]), " "]);
  const extent = `${map.cells.length} × ${map.cells[0].length} cells, over the part that the model sees (dashed).`;
  return element("p", "map-legend", element("strong", "", breakable(map.title)), " ", ...keys, element("small", "", extent));
}

// The classes' probabilities. The answer, the first answer and the true class always show.
function guesses(current, trueClass) {
  const { classes, positive } = current.cases;
  const { answer, threshold } = current.now;
  const [now, before] = [current.now.probabilities, current.before.probabilities];
  const always = [answer, current.before.answer, trueClass];
  const likeliest = () => descending(now).filter((index, rank) => rank < CLASSES_SHOWN || always.includes(index));
  const rows = (classes.length <= CLASSES_THAT_FIT ? [...classes.keys()] : likeliest()).map((index) => {
    const change = now === before ? [] : [element("small", "before", `${percent(before[index])} → `)];
    const [name, fill] = [element("span", "class", breakable(classes[index])), element("i", "")];
    fill.style.width = percent(now[index]);
    const row = element("div", "guess", name, element("span", "bar", fill), element("span", "share", ...change, percent(now[index])));
    row.classList.toggle("answer", index === answer);
    row.classList.toggle("true", index === trueClass);
    row.dataset.probability = now[index];
    return row;
  });
  if (threshold === null) return rows;
  return [...rows, element("p", "decision", "The answer is ", breakable(classes[positive]), ` above ${brief(100 * threshold)}%.`)];
}

// Each control has a `node`, and shows a value by `show`. It tells `change` of a new one, or of undefined.
// No field lets the browser restore its content, which after Back would be a correction that does not act.

function buttonsControl(name, options, change) {
  const buttons = options.map(({ text, value }) => {
    const made = button(breakable(text), () => change(made.getAttribute("aria-pressed") === "true" ? undefined : value));
    made.setAttribute("aria-label", `Set ${name} to ${text}`);
    return made;
  });
  const show = (chosen) => buttons.forEach((made, index) => made.setAttribute("aria-pressed", options[index].value === chosen));
  return { node: element("div", "controls", ...buttons), buttons, show };
}

function menuControl(name, options, change) {
  const field = element("select", "", new Option("–"), ...options.map(({ text }) => new Option(text)));
  field.setAttribute("autocomplete", "off");
  field.setAttribute("aria-label", `Set ${name}`);
  field.addEventListener("change", () => change(options[field.selectedIndex - 1]?.value));
  const show = (chosen) => (field.selectedIndex = 1 + options.findIndex(({ value }) => value === chosen));
  return { node: element("div", "controls", field), field, show };
}

// A number with a point or a comma, or else what is wrong with the text.
function typedNumber(text) {
  const plain = text.trim().replace("−", "-");
  if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(plain)) return `Write ${plain.replace(",", "")} or ${plain.replace(",", ".")}.`;
  const number = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i.test(plain) ? Number(plain.replace(",", ".")) : NaN;
  return Number.isFinite(Math.fround(number)) ? number : "Write a number, such as 2.5.";
}

function numberControl(name, change) {
  const field = Object.assign(element("input", ""), { type: "text", inputMode: "decimal", autocomplete: "off" });
  const fault = element("small", "fault");
  field.setAttribute("aria-label", `Set ${name}`);
  const typed = () => (field.value.trim() ? typedNumber(field.value) : undefined);
  const mark = () => {
    fault.textContent = typeof typed() === "string" ? typed() : "";
    field.setCustomValidity(fault.textContent);
  };
  let typing = false;
  field.addEventListener("input", () => {
    mark();
    typing = true;
    change(fault.textContent ? undefined : typed());
    typing = false;
  });
  const show = (chosen) => {
    if (!typing && chosen !== typed()) field.value = typeof chosen === "number" ? chosen : "";
    mark();
  };
  return { node: element("div", "controls", field, fault), field, show };
}

// A concept's name, the model's value, the stored one and a control. `update` shows the case as it now is.
function conceptRow(current, place, control, showMap) {
  const concept = current.cases.concepts[place];
  const name = current.map(place) ? button(breakable(concept.name), showMap) : element("span", "", breakable(concept.name));
  Object.assign(name, { className: "name", title: current.map(place) ? "Show where the model sees it" : "" });
  const truth = valueIn(concept, current.truth);
  const stored = element("span", "stored", ...(Number.isNaN(truth) ? [] : [breakable(valueText(concept, truth))]));
  const predicted = element("span", "predicted");
  const node = element("div", "concept", name, predicted, stored, ...(control ? [control.node] : []));
  const update = (mapped) => {
    const value = current.corrections.get(place);
    const before = readingText(concept, current.before.values);
    const isSet = value !== undefined && value !== UNKNOWN;
    const now = isSet ? valueText(concept, value) : readingText(concept, current.now.values);
    const change = now === before ? [] : [element("small", "before", breakable(before))];
    predicted.replaceChildren(...change, element("span", "now", breakable(now)));
    node.classList.toggle("set", value !== undefined);
    node.classList.toggle("mistaken", current.mistaken(place));
    if (current.map(place)) name.setAttribute("aria-pressed", mapped === place);
    control?.show(value);
  };
  return { node, update };
}
