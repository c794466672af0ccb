// The annotation page. The server holds the labels; this module queues edits and draws tiles.

import { TransientError, fetchJson } from "./api.js";
import { TileCache } from "./tiles.js";
import { Viewport, addGestures } from "./viewport.js";

const DIAMETERS = [1, 2, 3, 5, 7, 9, 13, 19, 27, 39, 55, 79, 111, 159, 225];
const MAX_PREDICTED_TILES = 48;
const POLL_MILLISECONDS = 1000;
const PAN_STEP = 120;
const UNLABELLED = 0;

const getElement = (id) => document.getElementById(id);
const getChoice = (name) => document.querySelector(`[name="${name}"]:checked`)?.value;
const canvas = getElement("canvas");
const strokeCanvas = document.createElement("canvas");
const bandSelects = [...getElement("bands").children];

const project = await fetchJson("project");
const viewport = new Viewport(canvas, update);
const tiles = new TileCache(viewport, project.tile_size);
const edits = []; // not yet confirmed by the server, oldest first
let state = { classes: [], values: [], colours: [], labelled_images: [] };
let image = null; // index and metadata of the displayed image
let strokes = []; // drawn locally until the label tiles include them
let activeStroke = null;
let pointer = null; // positions in image pixels
let suggestion = null;
let focus; // the tiles nearest to it are predicted first
let isSpaceDown = false;
let isSynchronising = false;
let isPollDue = false;
let isOffline = false; // pauses requests until a poll succeeds
let hasTileError = false; // pauses tile requests until the user changes something
let frameRequest;

// Layers

function getLayers() {
  const { index, top_level: topLevel, channels } = image;
  const idealLevel = Math.floor(-Math.log2(viewport.scale * devicePixelRatio));
  const level = Math.min(Math.max(idealLevel, 0), topLevel);
  const bands = channels > 1 ? bandSelects.map((select) => select.value).join() : "1";
  const display = { image: index, bands, saturation: getElement("saturation").value };
  const stride = 1 << level;
  const createLayer = (name, parameters, version) => ({ name, level, stride, parameters, version });
  const scene = createLayer("image", display, JSON.stringify(display));
  const labels = createLayer("labels", { image: index }, state.revision);
  const createOverlay = (stride) => {
    const layer = createLayer(getChoice("overlay"), { image: index, stride }, state.revision);
    return { ...layer, level: 0, stride };
  };
  // A draft is requested even before the first stroke, so that the server caches its features.
  const draft = createOverlay(project.draft_stride);
  const isTooWide = tiles.listVisible(draft).length > MAX_PREDICTED_TILES;
  const hasDraft = draft.name && !isTooWide;
  // A stroke would wait for a full tile, which takes half a second.
  const isIdle = !activeStroke && state.labelled_images.length;
  const hasDetail = hasDraft && isIdle && stride < project.draft_stride;
  return {
    overview: { ...scene, level: topLevel, stride: 1 << topLevel },
    scene,
    labels,
    draft: hasDraft ? draft : null,
    detail: hasDetail ? createOverlay(1) : null,
    isTooWide,
  };
}

function findStaleTile(...layers) {
  return layers
    .flatMap((layer) => (layer ? tiles.listVisible(layer, focus) : []))
    .find((tile) => !tiles.isCurrent(tile));
}

// Drawing

function prepareContext(target) {
  target.width = Math.round(canvas.clientWidth * devicePixelRatio) || 1;
  target.height = Math.round(canvas.clientHeight * devicePixelRatio) || 1;
  const context = target.getContext("2d");
  const scale = viewport.scale * devicePixelRatio;
  const [left, top] = viewport.toImage([0, 0]);
  context.setTransform(scale, 0, 0, scale, -left * scale, -top * scale);
  context.rect(0, 0, ...viewport.size);
  context.clip();
  return context;
}

function drawStroke(context, { points, diameter, value }) {
  context.globalCompositeOperation = value === UNLABELLED ? "destination-out" : "source-over";
  context.strokeStyle = state.colours[state.values.indexOf(value)] ?? "black";
  context.lineWidth = diameter;
  context.lineCap = context.lineJoin = "round";
  context.beginPath();
  for (const point of [points[0], ...points]) context.lineTo(...point);
  context.stroke();
}

function drawRing(context, centre, radius, width) {
  context.beginPath();
  context.arc(...centre, radius, 0, 2 * Math.PI);
  for (const [colour, lineWidth] of [["black", width + 2], ["white", width]]) {
    context.strokeStyle = colour;
    context.lineWidth = lineWidth / viewport.scale;
    context.stroke();
  }
}

function draw() {
  const context = prepareContext(canvas);
  if (!image) return;
  const { overview, scene, labels, draft } = getLayers();
  tiles.draw(context, overview);
  tiles.draw(context, scene);
  context.globalAlpha = getElement("opacity").value;
  if (draft) tiles.draw(context, draft);
  context.globalAlpha = 1;

  const strokeContext = prepareContext(strokeCanvas);
  tiles.draw(strokeContext, labels);
  for (const stroke of strokes) if (stroke.image === image.index) drawStroke(strokeContext, stroke);
  context.save();
  context.resetTransform();
  // The shadow distinguishes a stroke from the predicted region of the same colour.
  context.shadowColor = "black";
  context.shadowBlur = 3;
  context.drawImage(strokeCanvas, 0, 0);
  context.restore();
  if (suggestion) drawRing(context, suggestion, 36 / viewport.scale, 3);
  if (pointer && !isPanning()) drawRing(context, pointer, getDiameter() / 2, 1);
}

function getStatus() {
  if (edits[0]?.endpoint === "model") return "Training the model…";
  if (edits.length) return "Saving…";
  if (!image || isOffline || hasTileError) return "";
  const { overview, scene, labels, draft, detail, isTooWide } = getLayers();
  if (findStaleTile(overview, scene, labels)) return "Loading…";
  if (state.classes.length < 2) return "Add at least two classes.";
  if (!state.labelled_images.length) return "Paint a stroke of each class.";
  if (findStaleTile(draft)) return "Updating the map…";
  if (findStaleTile(detail)) return "Refining the map…";
  if (isTooWide) return "Labels saved. Zoom in to see the map.";
  return state.is_model_saved ? "Labels and model saved." : "Labels saved.";
}

function render() {
  cancelAnimationFrame(frameRequest);
  frameRequest = requestAnimationFrame(draw);
  const status = getStatus();
  if (getElement("status").textContent !== status) getElement("status").textContent = status;
  getElement("diameter-value").value = `${getDiameter()} px`;
  getElement("uncertainty-key").hidden = getChoice("overlay") !== "uncertainty";
  canvas.classList.toggle("panning", isPanning());
}

function showMessage(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

function clearError() {
  hasTileError = false;
  if (!isOffline) showMessage("error", "");
}

// Synchronisation with the server

function isConnectionError(error) {
  // A response that is cut off raises TypeError, and a server that is stopping sends 503.
  return error instanceof TypeError || (error instanceof TransientError && error.status !== 500);
}

function update() {
  render();
  synchronise();
}

/** Send one request at a time, edits first, so that a stroke never waits for a queue of tiles. */
async function synchronise() {
  if (isSynchronising || isOffline || !image) return;
  isSynchronising = true;
  try {
    while (image && (await sendNextRequest())) render();
  } catch (error) {
    isOffline = isConnectionError(error);
    hasTileError = !isOffline;
    const suffix = isOffline ? " Keep this page open: it saves your changes when it can." : "";
    showMessage("error", error.message + suffix);
  }
  isSynchronising = false;
  render();
}

async function sendNextRequest() {
  if (edits.length) {
    await sendEdit(edits[0]);
    edits.shift();
    return true;
  }
  if (isPollDue) {
    isPollDue = false;
    setState(await fetchJson("state", { image: image.index }));
    return true;
  }
  const { overview, scene, labels, draft, detail } = getLayers();
  if (!findStaleTile(labels)) strokes = strokes.filter((stroke) => stroke === activeStroke);
  const tile = !hasTileError && findStaleTile(overview, scene, labels, draft, detail);
  if (tile) await tiles.load(tile);
  return Boolean(tile);
}

async function sendEdit({ endpoint, parameters, body, onSuccess }) {
  try {
    const response = await fetchJson(endpoint, parameters, JSON.stringify(body ?? null));
    setState(response);
    onSuccess?.(response);
  } catch (error) {
    // Only a lost connection is retried. Painting a stroke twice has no further effect.
    if (isConnectionError(error)) throw error;
    showMessage("error", error.message);
    renderClasses();
  }
}

function queueEdit(endpoint, parameters = {}, body = null, onSuccess = null) {
  if (!image) return;
  edits.push({ endpoint, parameters: { image: image.index, ...parameters }, body, onSuccess });
  suggestion = null;
  showMessage("result", "");
  clearError();
  update();
}

function setState(newState) {
  const serialiseClasses = ({ classes, values, colours }) => JSON.stringify([classes, values, colours]);
  const haveClassesChanged = serialiseClasses(newState) !== serialiseClasses(state);
  state = newState;
  if (haveClassesChanged) renderClasses();
  getElement("undo").disabled = !state.can_undo;
  getElement("redo").disabled = !state.can_redo;
  getElement("save").disabled = getElement("suggest").disabled = !state.labelled_images.length;
  const labelledImages = new Set(state.labelled_images);
  for (const option of getElement("image").options) {
    const text = project.images[option.index] + (labelledImages.has(option.index) ? " ✓" : "");
    if (option.textContent !== text) option.textContent = text;
  }
}

/** Fetch the changes made in other tabs, and resume after a lost connection. */
async function poll() {
  if (isOffline && (await fetchJson("project").catch(() => null))) {
    isOffline = false;
    clearError();
  }
  isPollDue = !document.hidden;
  synchronise();
}

async function openImage(index) {
  if (!(index in project.images)) return;
  getElement("image").selectedIndex = index;
  history.replaceState(null, "", `#${index}`);
  const previous = image;
  image = suggestion = null;
  focus = undefined;
  clearError();
  try {
    const metadata = await fetchJson("image", { image: index });
    if (getElement("image").selectedIndex !== index) return;
    image = { index, ...metadata };
  } catch (error) {
    showMessage("error", error.message);
    return render();
  }
  if (image.channels !== previous?.channels || image.dtype !== previous.dtype) resetDisplay();
  viewport.size = [image.width, image.height];
  isPollDue = true;
  viewport.fit();
}

// Controls

function resetDisplay() {
  getElement("bands").hidden = image.channels === 1;
  getElement("saturation").value = image.dtype === "uint8" && image.channels <= 3 ? 0 : 20;
  bandSelects.forEach((select, index) => {
    select.replaceChildren(...Array.from({ length: image.channels }, (_, band) => new Option(band + 1)));
    select.selectedIndex = image.channels >= 3 ? index : 0;
  });
}

function renderClasses() {
  const selectedValue = Number(getChoice("class"));
  const items = state.values.map((value, index) => {
    const item = getElement("class-template").content.firstElementChild.cloneNode(true);
    const [radio, colour, name, remove] = item.children;
    const label = state.classes[index];
    radio.value = value;
    radio.checked = state.values.includes(selectedValue) ? value === selectedValue : !index;
    colour.value = state.colours[index];
    name.value = radio.ariaLabel = label;
    colour.ariaLabel = `Colour of ${label}`;
    name.ariaLabel = `Name of ${label}`;
    remove.ariaLabel = remove.title = `Remove ${label}`;
    radio.onclick = name.onfocus = () => selectClass(index);
    colour.onchange = name.onchange = () =>
      queueEdit("class", { value, name: name.value, colour: colour.value });
    remove.onclick = () => queueEdit("remove-class", { value });
    return item;
  });
  getElement("classes").replaceChildren(...items);
}

function select(name, value) {
  const radio = document.querySelector(`[name="${name}"][value="${value}"]`);
  if (radio) radio.checked = true;
  update();
}

function selectClass(index) {
  select("class", state.values[index]);
  select("tool", "brush");
}

function getDiameter() {
  return DIAMETERS[getElement("diameter").value];
}

function isPanning() {
  return isSpaceDown || getChoice("tool") === "pan" || !state.classes.length;
}

async function goToSuggestion() {
  const { position } = await fetchJson("suggestion", { image: image.index });
  if (!position) return showMessage("error", "No map is displayed yet.");
  suggestion = position;
  viewport.reveal(position, Math.max(viewport.scale, 1.5));
}

function saveModel() {
  queueEdit("model", {}, null, ({ messages }) => {
    const lines = [`Saved ${project.model}. To write the map, run: ${project.command}`, ...messages];
    showMessage("result", lines.join("\n"));
  });
}

const undo = () => queueEdit("undo", { redo: 0 });
const redo = () => queueEdit("undo", { redo: 1 });
const buttonActions = {
  undo,
  redo,
  save: saveModel,
  suggest: goToSuggestion,
  fit: () => viewport.fit(),
  "zoom-in": () => viewport.zoom(1.5),
  "zoom-out": () => viewport.zoom(1 / 1.5),
};
const controlKeyActions = { z: undo, Z: redo, y: redo, s: saveModel };
const keyActions = {
  b: () => select("tool", "brush"),
  e: () => select("tool", "eraser"),
  h: () => select("tool", "pan"),
  m: () => select("overlay", "prediction"),
  u: () => select("overlay", "uncertainty"),
  i: () => select("overlay", ""),
  n: goToSuggestion,
  "[": () => getElement("diameter").stepDown(),
  "]": () => getElement("diameter").stepUp(),
  "+": buttonActions["zoom-in"],
  "=": buttonActions["zoom-in"],
  "-": buttonActions["zoom-out"],
  0: buttonActions.fit,
  PageUp: () => openImage(getElement("image").selectedIndex - 1),
  PageDown: () => openImage(getElement("image").selectedIndex + 1),
  ...Object.fromEntries([..."123456789"].map((key, index) => [key, () => selectClass(index)])),
};
// Other controls have their own use for these keys.
const canvasKeyActions = {
  " ": () => (isSpaceDown = true),
  ArrowLeft: () => viewport.pan([PAN_STEP, 0]),
  ArrowRight: () => viewport.pan([-PAN_STEP, 0]),
  ArrowUp: () => viewport.pan([0, PAN_STEP]),
  ArrowDown: () => viewport.pan([0, -PAN_STEP]),
};

onkeydown = (event) => {
  if (event.target.type === "text") return;
  const isOnCanvas = [canvas, document.body].includes(event.target);
  const hasControlKey = (event.ctrlKey || event.metaKey) && !event.altKey;
  const plainKeyActions = { ...keyActions, ...(isOnCanvas && canvasKeyActions) };
  const actions = hasControlKey ? controlKeyActions : plainKeyActions;
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
  render();
};
onkeyup = onblur = () => {
  isSpaceDown = false;
  render();
};
onbeforeunload = (event) => {
  if (edits.length) event.preventDefault();
};
for (const [id, action] of Object.entries(buttonActions)) getElement(id).onclick = action;
document.querySelector("aside").oninput = () => {
  clearError();
  update();
};
getElement("image").onchange = (event) => openImage(event.target.selectedIndex);
getElement("add-class").onsubmit = (event) => {
  event.preventDefault();
  const previousValues = state.values;
  queueEdit("class", { name: getElement("class-name").value }, null, ({ values }) =>
    selectClass(values.findLastIndex((value) => !previousValues.includes(value))),
  );
  event.target.reset();
};

addGestures(viewport, {
  isPanning: () => isPanning() || !image,
  start(point) {
    const value = getChoice("tool") === "eraser" ? UNLABELLED : Number(getChoice("class"));
    activeStroke = { image: image.index, points: [point], diameter: getDiameter(), value };
    strokes.push(activeStroke);
    render();
  },
  extend(point) {
    activeStroke.points.push(point);
  },
  finish() {
    const { points, ...parameters } = activeStroke;
    activeStroke = null;
    focus = points.at(-1);
    queueEdit("stroke", parameters, points);
  },
  cancel() {
    strokes.pop();
    activeStroke = null;
    update();
  },
  hover(point) {
    pointer = point;
    render();
  },
});

getElement("image").replaceChildren(...project.images.map((name) => new Option(name)));
new ResizeObserver(update).observe(canvas);
setInterval(poll, POLL_MILLISECONDS);
await openImage(Math.min(Number(location.hash.slice(1)) || 0, project.images.length - 1));
