// A review's picture, with zoom, brightness and contrast.

const ZOOM_STEP = 1.4;
const MOST_ZOOM = 16;
const byId = (id) => document.getElementById(id);

class Viewer {
  constructor() {
    Object.assign(this, { stage: byId("stage"), pointers: new Map(), zoom: 1, x: 0, y: 0 });
    byId("zoom-in").addEventListener("click", () => this.zoomBy(ZOOM_STEP));
    byId("zoom-out").addEventListener("click", () => this.zoomBy(1 / ZOOM_STEP));
    byId("fit").addEventListener("click", () => this.reset());
    byId("invert").addEventListener("click", () => this.invert(!this.inverted));
    for (const id of ["brightness", "contrast"]) byId(id).addEventListener("input", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.stage);
    const { stage } = this;
    stage.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(ZOOM_STEP ** -Math.max(-1, Math.min(1, event.deltaY / 100)), event);
    }, { passive: false });
    stage.addEventListener("dblclick", (event) => this.zoomBy(this.zoom > 1 ? 0 : ZOOM_STEP ** 3, event));
    stage.addEventListener("pointerdown", (event) => {
      stage.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, event);
    });
    stage.addEventListener("pointermove", (event) => this.drag(event));
    stage.addEventListener("lostpointercapture", (event) => this.pointers.delete(event.pointerId));
  }

  // Another case starts whole. Brightness and contrast stay.
  show(example, map) {
    if (example === this.example && map?.cells === this.cells) return;
    if (example !== this.example) this.zoom = 1;
    Object.assign(this, { example, cells: map?.cells });
    this.stage.replaceChildren(example.image ? picture(example, map) : element("p", "soft", "This case has no picture."));
    byId("legend").replaceChildren(legend(map));
    this.draw();
  }

  reset() {
    byId("brightness").value = byId("contrast").value = 0;
    this.zoom = 1;
    this.invert(false);
  }

  invert(inverted) {
    this.inverted = inverted;
    byId("invert").setAttribute("aria-pressed", inverted);
    this.draw();
  }

  // The point under `pointer`, or else the centre, stays where it is.
  zoomBy(factor, pointer) {
    const box = this.stage.getBoundingClientRect();
    const [x, y] = pointer ? [pointer.clientX - box.x - box.width / 2, pointer.clientY - box.y - box.height / 2] : [0, 0];
    const zoom = Math.max(1, Math.min(MOST_ZOOM, this.zoom * factor));
    Object.assign(this, { zoom, x: x + ((this.x - x) * zoom) / this.zoom, y: y + ((this.y - y) * zoom) / this.zoom });
    this.draw();
  }

  // One pointer moves the picture, and two pinch it.
  drag(event) {
    const last = this.pointers.get(event.pointerId);
    if (!last) return;
    this.pointers.set(event.pointerId, event);
    const other = [...this.pointers.values()].find((pointer) => pointer !== event);
    const distance = (pointer) => Math.hypot(pointer.clientX - other.clientX, pointer.clientY - other.clientY) || 1;
    if (other) return this.zoomBy(distance(event) / distance(last), other);
    this.x += event.clientX - last.clientX;
    this.y += event.clientY - last.clientY;
    this.draw();
  }

  draw() {
    const shown = this.stage.querySelector(".picture");
    if (!shown) return;
    const { clientWidth, clientHeight } = this.stage;
    const scale = this.zoom * Math.min(clientWidth / this.example.size[0], clientHeight / this.example.size[1]);
    const [width, height] = this.example.size.map((side) => side * scale);
    const within = (shift, spare) => Math.sign(shift) * Math.min(Math.abs(shift), Math.max(spare, 0) / 2);
    [this.x, this.y] = [within(this.x, width - clientWidth), within(this.y, height - clientHeight)];
    const [left, top] = [(clientWidth - width) / 2 + this.x, (clientHeight - height) / 2 + this.y];
    Object.assign(shown.style, { width: `${width}px`, left: `${left}px`, top: `${top}px` });
    const [brightness, contrast] = ["brightness", "contrast"].map((id) => 3 ** (byId(id).value / 100));
    const filters = [`grayscale(${+Boolean(this.cells)})`, `brightness(${brightness})`, `contrast(${contrast})`, `invert(${+Boolean(this.inverted)})`];
    shown.firstChild.style.filter = filters.join(" ");
    this.stage.classList.toggle("zoomed", this.zoom > 1);
  }
}
