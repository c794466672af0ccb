// The mapping between an image and a canvas, and the gestures that change it or draw strokes.

const MAX_SCALE = 32;

export class Viewport {
  scale = 1; // CSS pixels per image pixel
  centre = [0, 0]; // in image pixels
  size = [1, 1]; // of the image

  constructor(canvas, onChange) {
    this.canvas = canvas;
    this.onChange = onChange;
  }

  get fittedScale() {
    return Math.min(this.canvas.clientWidth / this.size[0], this.canvas.clientHeight / this.size[1]);
  }

  /** Convert a position on the canvas to image pixels. */
  toImage([x, y]) {
    return [
      this.centre[0] + (x - this.canvas.clientWidth / 2) / this.scale,
      this.centre[1] + (y - this.canvas.clientHeight / 2) / this.scale,
    ];
  }

  moveTo(centre, scale = this.scale) {
    this.scale = scale;
    this.centre = centre.map((value, axis) => Math.min(Math.max(value, 0), this.size[axis]));
    this.onChange();
  }

  fit() {
    this.moveTo(this.size.map((length) => length / 2), this.fittedScale);
  }

  /** Move `point` as near to the centre as is possible while the image fills the canvas. */
  reveal(point, scale) {
    const centre = [this.canvas.clientWidth, this.canvas.clientHeight].map((length, axis) => {
      const margin = Math.min(length / scale, this.size[axis]) / 2;
      return Math.min(Math.max(point[axis], margin), this.size[axis] - margin);
    });
    this.moveTo(centre, scale);
  }

  pan(offset) {
    this.moveTo(this.centre.map((value, axis) => value - offset[axis] / this.scale));
  }

  /** Scale by `factor`, keeping the image point `anchor` at its position on the canvas. */
  zoom(factor, anchor = this.centre) {
    const minScale = Math.min(this.fittedScale / 2, 1);
    const scale = Math.min(Math.max(this.scale * factor, minScale), MAX_SCALE);
    const ratio = this.scale / scale;
    this.moveTo(anchor.map((value, axis) => value + (this.centre[axis] - value) * ratio), scale);
  }
}

/**
 * One pointer draws, unless `brush.isPanning()` or it is not the main button. Two pointers pan and
 * zoom. `brush` has the methods start, extend, finish, cancel and hover.
 */
export function addGestures(viewport, brush) {
  const { canvas } = viewport;
  const pointers = new Map();
  let isDrawing = false;

  function getPosition(event) {
    const { left, top } = canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  function measurePointers() {
    const [first, second = first] = pointers.values();
    const midpoint = first.map((value, axis) => (value + second[axis]) / 2);
    return { midpoint, distance: Math.hypot(first[0] - second[0], first[1] - second[1]) };
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    canvas.focus();
    pointers.set(event.pointerId, getPosition(event));
    if (isDrawing) brush.cancel();
    isDrawing = pointers.size === 1 && event.button === 0 && !brush.isPanning();
    if (isDrawing) brush.start(viewport.toImage(getPosition(event)));
  };
  canvas.onpointermove = (event) => {
    brush.hover(event.pointerType === "touch" ? null : viewport.toImage(getPosition(event)));
    if (!pointers.has(event.pointerId)) return;
    const before = measurePointers();
    pointers.set(event.pointerId, getPosition(event));
    if (isDrawing) return brush.extend(viewport.toImage(getPosition(event)));
    const { midpoint, distance } = measurePointers();
    viewport.pan(midpoint.map((value, axis) => value - before.midpoint[axis]));
    if (distance && before.distance)
      viewport.zoom(distance / before.distance, viewport.toImage(midpoint));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    pointers.delete(event.pointerId);
    if (isDrawing) event.type === "pointerup" ? brush.finish() : brush.cancel();
    isDrawing = false;
  };
  canvas.onpointerleave = () => brush.hover(null);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    viewport.zoom(2 ** (-event.deltaY / 400), viewport.toImage(getPosition(event)));
  };
}
