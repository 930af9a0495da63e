// Names come from users' data, so they reach the page only as text nodes and attribute values.

const CLASSES_SHOWN = 3;
const CONCEPTS_SHOWN = 3; // of the likeliest, of the least likely, and of the other mistaken ones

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

function track(share) {
  const fill = element("i", "");
  fill.style.width = `${100 * share}%`;
  return element("div", "track", fill);
}

function unpack(text) {
  const view = new DataView(Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0)).buffer);
  return Array.from({ length: view.byteLength / 4 }, (_, index) => view.getFloat32(4 * index, true));
}

function descending(values) {
  return [...values.keys()].sort((first, second) => values[second] - values[first]);
}

function brief(value) {
  return String(Number(value.toPrecision(3)));
}

function softmax(logits) {
  const largest = logits.reduce((most, logit) => Math.max(most, logit));
  const weights = logits.map((logit) => Math.exp(logit - largest));
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

// Each of these two gives a function from corrections, by column, to the classes' probabilities.
function affineHead(slopes, example) {
  const [start, anchors] = [example.logits, example.anchors].map(unpack);
  return (corrections) => {
    const logits = [...start];
    for (const [column, value] of corrections) {
      const change = value - anchors[column];
      for (const index of logits.keys()) logits[index] += change * slopes[column * logits.length + index];
    }
    return softmax(logits);
  };
}

function codebookHead({ book, priors, weights, yes_or_no: yesOrNo, settings: [candidates, mismatch] }, example) {
  const [offsets, outside] = [example.offsets, example.outside].map(unpack);
  const vectors = priors.slice(1).map((_, entry) => book.slice(entry * outside.length, (entry + 1) * outside.length));
  return (corrections) => {
    const [present, absent] = [example.present, example.absent].map(unpack);
    for (const [column, value] of corrections) {
      present[column] = Math.max(Math.log(value), mismatch);
      absent[column] = yesOrNo[column] * Math.max(Math.log(1 - value), mismatch);
    }
    const likelihood = (vector) => vector.reduce((sum, on, column) => sum + (on ? present : absent)[column], 0);
    const scores = priors.map((prior, entry) => prior + likelihood(vectors[entry] ?? []));
    const agrees = (entry) => vectors[entry] && [...corrections].every(([column, value]) => vectors[entry][column] === value);
    const order = descending(scores);
    const best = [...order.filter(agrees), ...order.filter((entry) => !agrees(entry)).slice(0, candidates)];
    const shares = softmax(best.map((entry) => scores[entry]));
    const labels = best.map((entry) => {
      const vector = (vectors[entry] ?? outside).map((value, column) => corrections.get(column) ?? value);
      const logit = (offset, index) => vector.reduce((sum, value, column) => sum + value * weights[column * offsets.length + index], offset);
      return softmax(offsets.map(logit));
    });
    return offsets.map((_, index) => labels.reduce((sum, probabilities, place) => sum + shares[place] * probabilities[index], 0));
  };
}

// A picture, with a concept's map over the part that the model sees.
function picture(example, cells) {
  const image = Object.assign(element("img", ""), { src: example.image, alt: example.name });
  image.addEventListener("load", () => image.classList.toggle("tiny", image.naturalWidth <= 64));
  if (!cells) return element("span", "picture", image);
  const canvas = Object.assign(element("canvas", ""), { width: cells[0].length, height: cells.length });
  const colours = cells.flat().flatMap((cell) => [...(cell > 0 ? [230, 30, 20] : [20, 90, 230]), 1.7 * Math.abs(cell)]);
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(colours), canvas.width), 0, 0);
  ["top", "left", "height", "width"].forEach((key, index) => (canvas.style[key] = `${100 * example.box[index]}%`));
  return element("span", "picture mapped", image, canvas);
}

function zoom(example, cells, caption) {
  const dialog = element("dialog", "zoom", picture(example, cells), element("p", "", breakable(caption)));
  dialog.append(button("Close", () => {}));
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

class Card {
  constructor(gallery, example, head) {
    Object.assign(this, { gallery, example, head, corrections: new Map(), expanded: false, mapped: null });
    for (const key of ["values", "truth"]) this[key] = unpack(example[key]);
    this.before = head ? head(this.corrections) : softmax(unpack(example.logits));
    this.frame = element("div", "frame");
    this.guesses = element("div", "guesses");
    this.list = element("div", "concept-list");
    const truth = element("div", "truth", "True class: ", breakable(gallery.classes[example.label]));
    const summary = element("div", "summary", this.frame, this.guesses);
    this.node = element("article", head ? "card" : "card fixed", truth, summary, this.list, this.actions());
    this.node.dataset.name = example.name;
    this.showPicture();
    this.listConcepts();
  }

  // Of the concept's predicted value.
  mapOf(concept) {
    const columns = this.gallery.concepts[concept]?.columns ?? [];
    return columns.map((column) => this.example.maps?.[column]).find(Boolean);
  }

  showPicture() {
    if (!this.example.image) return this.frame.append(element("div", "no-image", "no image"));
    const cells = this.mapOf(this.mapped);
    const caption = cells ? `${this.gallery.concepts[this.mapped].name}: red speaks for it, blue against` : this.example.name;
    const opener = button(picture(this.example, cells), () => zoom(this.example, cells, caption));
    opener.setAttribute("aria-label", "Zoom");
    this.frame.replaceChildren(opener);
  }

  actions() {
    const row = element("div", "actions");
    if (this.head) {
      const known = [...this.truth.entries()].filter(([, value]) => !Number.isNaN(value));
      const replace = (entries) => () => {
        this.corrections = new Map(entries);
        this.listConcepts();
      };
      row.append(button("Correct all", replace(known)), button("Reset", replace([])));
    }
    if (this.shownConcepts().length < this.gallery.concepts.length) {
      const all = `Show all ${this.gallery.concepts.length}`;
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

  // A categorical concept's likeliest value, or any other's only column.
  leading(concept, values) {
    const { columns } = this.gallery.concepts[concept];
    return columns[descending(columns.map((column) => values[column]))[0]];
  }

  mistaken(concept) {
    const { kind } = this.gallery.concepts[concept];
    const column = this.leading(concept, this.values);
    if (kind === "categorical") return !Number.isNaN(this.truth[column]) && column !== this.leading(concept, this.truth);
    return kind !== "continuous" && Math.abs(this.values[column] - this.truth[column]) > 0.5;
  }

  corrected(concept) {
    return this.corrections.has(this.gallery.concepts[concept].columns[0]);
  }

  // In the data's order. A concept that is set always shows, since it acts.
  shownConcepts() {
    const all = [...this.gallery.concepts.keys()];
    if (this.expanded || all.length <= 5 * CONCEPTS_SHOWN) return all;
    const order = descending(all.map((concept) => this.values[this.leading(concept, this.values)]));
    const mistakes = order.slice(CONCEPTS_SHOWN, -CONCEPTS_SHOWN).filter((concept) => this.mistaken(concept));
    const chosen = [order.slice(0, CONCEPTS_SHOWN), mistakes.slice(0, CONCEPTS_SHOWN), order.slice(-CONCEPTS_SHOWN)].flat();
    return all.filter((concept) => chosen.includes(concept) || this.corrected(concept));
  }

  listConcepts() {
    const headings = ["concept", "predicted", "true", ...(this.head ? ["set to"] : [])];
    const head = element("div", "concept head", ...headings.map((text) => element("span", "", text)));
    this.list.replaceChildren(head, ...this.shownConcepts().map((concept) => this.conceptRow(concept)));
    this.showGuesses();
  }

  conceptRow(concept) {
    const { name, kind, columns, values } = this.gallery.concepts[concept];
    const [likeliest, actual] = [this.values, this.truth].map((byColumn) => this.leading(concept, byColumn));
    const word = (column) => values[columns.indexOf(column)];
    const figure = kind === "graded" || kind === "continuous" ? brief(this.values[likeliest]) : this.values[likeliest].toFixed(2);
    const truth = Number.isNaN(this.truth[likeliest]) ? "?" : (word(actual) ?? brief(this.truth[actual]));
    const predicted = element("span", "predicted", ...(values.length ? [breakable(word(likeliest)), " "] : []), element("small", "", figure));
    const row = element("div", "concept", this.conceptName(concept, name), predicted, element("span", "", breakable(truth)));
    const show = () => {
      row.classList.toggle("set", this.corrected(concept));
      row.classList.toggle("mistaken", this.mistaken(concept));
      const set = this.corrections.get(columns[0]);
      row.querySelectorAll(".controls button").forEach((control, choice) => control.setAttribute("aria-pressed", set === choice));
    };
    const change = (valueOf) => {
      for (const column of columns) {
        if (Number.isFinite(valueOf(column))) this.corrections.set(column, valueOf(column));
        else this.corrections.delete(column);
      }
      show();
      this.showGuesses();
    };
    if (this.head) row.append(element("div", "controls", ...this.controls(concept, change)));
    show();
    return row;
  }

  conceptName(concept, name) {
    if (!this.mapOf(concept)) return element("span", "name", breakable(name));
    const made = button(breakable(name), () => {
      this.mapped = this.mapped === concept ? null : concept;
      for (const other of this.list.querySelectorAll("button.name")) other.setAttribute("aria-pressed", other === made && this.mapped !== null);
      this.showPicture();
    });
    made.setAttribute("aria-pressed", this.mapped === concept);
    return Object.assign(made, { className: "name", title: "Show where it is seen" });
  }

  controls(concept, change) {
    const { name, kind, columns, values } = this.gallery.concepts[concept];
    if (kind === "binary") {
      return [0, 1].map((value) => {
        const made = button(String(value), () => {
          const next = this.corrections.get(columns[0]) === value ? NaN : value;
          change(() => next);
        });
        made.setAttribute("aria-label", `Set ${name} to ${value}`);
        return made;
      });
    }
    let field;
    if (kind === "categorical") {
      field = element("select", "", new Option("–", ""), ...values.map((value, index) => new Option(value, columns[index])));
      field.value = columns.find((column) => this.corrections.get(column) > 0.5) ?? "";
      field.addEventListener("change", () => change((column) => (field.value ? Number(column === Number(field.value)) : NaN)));
    } else {
      field = Object.assign(element("input", ""), { type: "number", step: kind === "graded" ? "1" : "any" });
      if (this.corrected(concept)) field.value = brief(this.corrections.get(columns[0]));
      field.addEventListener("input", () => change(() => field.valueAsNumber));
    }
    field.setAttribute("aria-label", `Set ${name}`);
    return [field];
  }

  showGuesses() {
    const probabilities = this.corrections.size ? this.head(this.corrections) : this.before;
    const percent = (share) => `${(100 * share).toFixed(1)}%`;
    // The first answer stays in view, however far a correction has pushed it down.
    const shown = new Set([...descending(probabilities).slice(0, CLASSES_SHOWN), descending(this.before)[0]]);
    const rows = [...shown].map((index) => {
      const share = probabilities[index];
      const before = this.corrections.size ? [element("small", "before", `${percent(this.before[index])} → `)] : [];
      const row = element("div", index === this.example.label ? "guess true" : "guess");
      row.append(breakable(this.gallery.classes[index]), element("span", "", ...before, percent(share)), track(share));
      row.dataset.probability = share;
      return row;
    });
    this.guesses.replaceChildren(...rows);
  }
}

function fillGallery(holder) {
  const gallery = JSON.parse(holder.nextElementSibling.textContent);
  const slopes = gallery.slopes.map(unpack);
  const codebook = gallery.codebook && Object.fromEntries(Object.entries(gallery.codebook).map(([name, text]) => [name, unpack(text)]));
  const cards = gallery.examples.map((example, index) => {
    if (codebook) return new Card(gallery, example, codebookHead(codebook, example));
    return new Card(gallery, example, slopes.length ? affineHead(slopes[index] ?? slopes[0], example) : null);
  });
  for (const [heading, right] of [["Wrong answers", false], ["Right answers", true]]) {
    const nodes = cards.filter((card) => card.example.right === right).map((card) => card.node);
    if (nodes.length) holder.append(element("h3", "", heading), element("div", "cards", ...nodes));
  }
}

document.querySelectorAll(".gallery").forEach(fillGallery);
