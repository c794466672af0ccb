// The live inspection page: polls the status, and lets the operator hold and label a frame.

import { fetchJson } from "./api.js";

const POLL_MILLISECONDS = 400;
const STALE_SECONDS = 5;
const OUTCOMES = {
  good: ["Pass", "good"],
  flawed: ["Reject", "bad"],
  fault: ["Camera fault", "warn"],
  error: ["Error", "warn"],
};
const LABELS = { good: "false alarm", flawed: "miss" };

const getElement = (id) => document.getElementById(id);
const setText = (id, text) => (getElement(id).textContent = text);
const formatRate = (rate) => (rate === null ? "–" : `${(100 * rate).toFixed(1)}%`);
const formatTime = (frame) => new Date(1000 * frame.time).toLocaleTimeString();

let displayedFrame = null;
let isHeld = false;
let displayRequestCount = 0;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function showMessage(id, text) {
  setText(id, text);
  getElement(id).hidden = !text;
}

/** Replace the image and its outcome together, so that they always belong to the same frame. */
async function displayFrame(frame) {
  const requestNumber = ++displayRequestCount;
  const image = getElement("image").cloneNode();
  image.hidden = frame.status === "error";
  if (!image.hidden) {
    image.src = `api/image?id=${frame.id}${getElement("marked").checked ? "" : "&unmarked"}`;
    await image.decode().catch(() => (image.hidden = true));
  }
  if (requestNumber !== displayRequestCount) return;
  displayedFrame = frame;
  getElement("image").replaceWith(image);
  const outcome = getElement("outcome");
  [outcome.firstChild.textContent, outcome.className] = OUTCOMES[frame.status];
  const score = frame.status === "error" ? [] : [`score ${frame.score.toFixed(2)}`];
  outcome.lastChild.textContent = [...score, frame.name, formatTime(frame)].join(" · ");
  setText("details", frame.details.slice(0, 3).join("\n") || "No defect.");
  renderActions();
}

function renderActions() {
  const status = displayedFrame.status;
  getElement("actions").hidden = false;
  getElement("hold").ariaPressed = isHeld;
  setText("hold", isHeld ? "Resume live view" : "Hold this frame");
  // Labels apply only to a held frame, since the live one may change just before the click.
  getElement("label-good").hidden = !isHeld || !["flawed", "fault"].includes(status);
  getElement("label-flawed").hidden = !isHeld || status !== "good";
}

async function holdFrame(frame) {
  isHeld = true;
  showMessage("message", "");
  try {
    await displayFrame(await fetchJson("hold", { id: frame.id }, "{}"));
    getElement("viewer").scrollIntoView({ block: "nearest" });
  } catch (error) {
    isHeld = false;
    showMessage("message", error.message);
  }
}

async function labelFrame(label) {
  try {
    const { path, command } = await fetchJson("feedback", { id: displayedFrame.id, label }, "{}");
    showMessage("message", `Saved as ${path}. To learn from it, run this and restart:\n${command}`);
  } catch (error) {
    showMessage("message", error.message);
  }
}

function createCard(frame) {
  const source = `api/image?id=${frame.id}&thumbnail`;
  const content =
    frame.status === "error"
      ? createElement("span", { className: "gap" }, "No image")
      : createElement("img", { src: source, alt: "", loading: "lazy" });
  const button = createElement(
    "button",
    { onclick: () => holdFrame(frame), title: frame.details.join("\n") },
    createElement("span", { className: "frame" }, content, createElement("span", { className: "badge" })),
    createElement("span", { className: "name" }, `${formatTime(frame)} ${frame.name}`),
  );
  return createElement("li", { className: `card ${OUTCOMES[frame.status][1]}` }, button);
}

/** Update a list, keeping the cards that remain. It is frozen while the pointer is over it. */
function renderCards(id, frames) {
  const list = getElement(id);
  if (list.matches(":hover") && matchMedia("(hover: hover)").matches) return;
  const cards = frames.map((frame) => {
    const key = `${frame.id}/${frame.time}`;
    const card = list.querySelector(`[data-key="${key}"]`) ?? createCard(frame);
    const hasScore = ["good", "flawed"].includes(frame.status);
    card.dataset.key = key;
    card.querySelector(".badge").textContent =
      LABELS[frame.label] ?? (hasScore ? frame.score.toFixed(2) : frame.status);
    return card;
  });
  for (const card of [...list.children]) if (!cards.includes(card)) card.remove();
  list.prepend(...cards.filter((card) => !card.isConnected));
}

async function renderStatus(status) {
  const { flawed, fault, error } = status.counts;
  const counts = { frames: status.frames, flawed, faults: fault + error, dropped: status.dropped };
  for (const [id, count] of Object.entries(counts)) setText(id, count.toLocaleString());
  setText("rate", formatRate(status.reject_rate));
  setText("recent-rate", formatRate(status.recent_reject_rate));
  renderCards("rejected", status.rejected);
  renderCards("passed", status.passed.slice(0, 8));
  const [latest] = [...status.rejected, ...status.passed].sort((a, b) => b.id - a.id);
  const age = latest ? Math.round(status.time - latest.time) : 0;
  setText("model", age < STALE_SECONDS ? status.model : `No frame for ${age} s · ${status.model}`);
  if (latest && !isHeld && latest.time !== displayedFrame?.time) await displayFrame(latest);
}

async function pollStatus() {
  try {
    await renderStatus(await fetchJson("status"));
    showMessage("connection", "");
  } catch (error) {
    showMessage("connection", error.message);
  }
  setTimeout(pollStatus, POLL_MILLISECONDS);
}

getElement("hold").onclick = () => {
  if (!isHeld) return holdFrame(displayedFrame);
  isHeld = false;
  showMessage("message", "");
  renderActions();
};
getElement("marked").onchange = () => displayFrame(displayedFrame);
for (const label of Object.keys(LABELS)) getElement(`label-${label}`).onclick = () => labelFrame(label);
pollStatus();
