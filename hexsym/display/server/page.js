// Entry point: renders the view that the URL hash describes, and maps actions to history changes.

import { TransientError, fetchJson } from "./api.js";
import { createBoxEditor } from "./boxes.js";
import { createFeedbackButton, formatCount } from "./cards.js";
import { loadDuplicatesView } from "./duplicates.js";
import {
  FILTER_NAMES,
  getFilters,
  getHashParameters,
  updateHash,
  isImageKey,
  getKeysWithLabel,
  buildHash,
  getFeedback,
  updateHistoryState,
  getHistoryState,
  getSubmittedFeedback,
  toggleFeedback,
} from "./state.js";
import { addUpload, loadUpload } from "./uploads.js";
import {
  loadGroupView,
  loadGroupsView,
  loadLocateView,
  getPageCount,
  loadSearchView,
} from "./views.js";

const INDEX_POLL_MS = 2000;
const PROGRESS_POLL_MS = 400;
const SCROLL_DEBOUNCE_MS = 150;

const $ = (id) => document.getElementById(id);
const getCards = () => [...$("sheet").querySelectorAll(".card")];
const hasQueryImage = (parameters) => parameters.has("image") || parameters.has("upload");
const isQuery = (parameters) => hasQueryImage(parameters) || parameters.has("text");
const isLocating = () => getHashParameters().get("mode") === "locate";

let index = null; // the server's latest index summary
let isBusy = false;
let isOutdated = false;
let isRestorePending = false; // whether the saved scroll position and focus are still to be restored
let isLoadingMore = false; // whether the pending view only extends the visible list
let progressTimer;
let scrollTimer;

// Rendering

async function loadQueryImage(parameters) {
  if (parameters.has("upload")) return loadUpload(parameters.get("upload"), index.upload_limit);
  // A numeric id, as in an old bookmark, may now refer to a different image.
  if (!isImageKey(parameters.get("image")))
    throw new Error("This address names no image. Pick it again.");
  const image = await fetchJson(`images/${parameters.get("image")}`, {
    copy: parameters.get("copy"),
  });
  const name = image.present ? image.path : `${image.path} (missing or changed)`;
  return { ...image, name, picture: `${image.picture}&side=1000` };
}

async function loadCurrentView() {
  const parameters = getHashParameters();
  if (!index) await loadIndexSummary();
  if (parameters.has("duplicates")) return loadDuplicatesView(parameters, refreshView);
  if (!isQuery(parameters))
    return (parameters.has("group") || parameters.has("with") ? loadGroupView : loadGroupsView)(
      parameters,
    );
  if (!hasQueryImage(parameters)) {
    $("query").hidden = $("similar").hidden = false;
    return loadSearchView(parameters, getFilters());
  }
  const image = await loadQueryImage(parameters).catch((error) => {
    if (!isLoadingMore) $("query").hidden = true;
    throw error;
  });
  if (!isOutdated) showQuery(image, parameters);
  const query = { image: parameters.get("image"), box: parameters.get("box"), ...getFilters() };
  return (parameters.get("mode") === "locate" ? loadLocateView : loadSearchView)(
    parameters,
    query,
    image.file,
  );
}

const showBox = createBoxEditor($("stage"), $("arm"), (box) => updateQuery({ box: box?.join() }));

function showQuery(image, parameters) {
  const box = parameters.get("box");
  $("query").hidden = false;
  if ($("query-picture").getAttribute("src") !== image.picture)
    $("query-picture").src = image.picture;
  $("stage").style.aspectRatio = Math.min(image.width / image.height, 3);
  $("query-name").textContent = `${image.name} · ${image.width}\u00a0×\u00a0${image.height}`;
  showBox(image, box?.split(",").map(Number) ?? null);
  $("box-row").hidden = !box;
  $("box-text").textContent = `Box ${box?.replaceAll(",", ", ")}`;
  document.querySelector(`[name=mode][value=${isLocating() ? "locate" : "search"}]`).checked = true;
  $("colour").value = parameters.get("colour") ?? $("colour").defaultValue;
  $("similar").hidden = isLocating();
}

/** Fill the search box and the filter form from the URL hash. */
function showSearchForms() {
  const parameters = getHashParameters();
  const filters = Object.entries(getFilters());
  $("query").classList.toggle("text-query", !hasQueryImage(parameters));
  $("text").value = parameters.get("text") ?? "";
  $("filters").hidden = !isQuery(parameters);
  $("filters-text").textContent = filters.map((entry) => entry.join(" ")).join(" · ");
  for (const name of FILTER_NAMES) $("filter-form")[name].value = parameters.get(name) ?? "";
}

function showText({ title = "", status = "", error = null }) {
  document.title = title ? `${title} · hexsym` : "hexsym";
  $("title").textContent = title;
  $("status").replaceChildren(status);
  $("error").hidden = !error;
  $("error-text").textContent = error?.message ?? "";
  $("retry").hidden = !(error instanceof TransientError);
  $("back").hidden = !location.hash;
}

function showView(view) {
  const { kind = "", more = false } = view;
  $("more").hidden = !more;
  $("more-error").hidden = true;
  $("rescan").hidden = kind !== "copies";
  $("sheet").className = `sheet ${kind}`;
  $("sheet").replaceChildren(...(view.cards ?? []));
  showText(view);
  showFeedback();
}

function showFeedback() {
  const feedback = getFeedback();
  for (const button of $("sheet").querySelectorAll("[data-mark]")) {
    const card = button.closest(".card");
    const isPressed = feedback.get(card.dataset.key) === button.dataset.mark;
    button.ariaPressed = isPressed;
    card.classList.toggle(button.dataset.mark, isPressed);
  }
  $("marked").replaceChildren(...[...feedback].reverse().map(createFeedbackButton));
  const counts = ["good", "bad"].map((mark) => getKeysWithLabel(feedback, mark).length);
  const limitSuffix = Math.max(...counts) >= index?.mark_limit ? " (the latest)" : "";
  $("marks-text").textContent = `${counts[0]} right, ${counts[1]} wrong${limitSuffix}`;
  $("feedback").hidden =
    $("query").hidden || isLocating() || !(feedback.size || getSubmittedFeedback().size);
}

// Scroll position and focus

/** Return the focused card's hash, and its index among the cards with that hash. */
function getFocusedCard() {
  const card = document.activeElement.closest(".card");
  return card && [card.firstChild.hash, getCardsByHash(card.firstChild.hash).indexOf(card)];
}

function getCardsByHash(hash) {
  return getCards().filter((card) => card.firstChild.hash === hash);
}

function saveScrollAndFocus() {
  clearTimeout(scrollTimer);
  if (!isRestorePending) updateHistoryState({ scroll: scrollY, focus: getFocusedCard() });
}

function showViewAndRestoreFocus(view) {
  const focusOwner = document.activeElement.closest("#sheet, #more, #rescan, #feedback, #error");
  const previousCount = getCards().length;
  const { scroll = 0, focus } = isRestorePending ? getHistoryState() : { focus: getFocusedCard() };
  if (view.unfinished) {
    saveScrollAndFocus();
    isRestorePending = true;
    return showView(view);
  }
  showView(view);
  const previousCard = focus && getCardsByHash(focus[0])[focus[1]];
  const card =
    previousCard ?? (focusOwner && getCards()[focusOwner.id === "more" ? previousCount : 0]);
  if (card) card.firstChild.focus({ preventScroll: true });
  else if (focusOwner) $("title").focus({ preventScroll: true });
  if (isRestorePending) scrollTo(0, scroll);
  isRestorePending = false;
}

/** Keep the visible list after "Show more" has failed, so that the button retries. */
function showMoreError(error) {
  updateHash({ pages: getPageCount(getHashParameters()) - 1 });
  $("more-error").textContent = error.message;
  $("more-error").hidden = false;
  $("more").scrollIntoView({ block: "nearest" });
}

/** Reload the view. One request runs at a time, and only the latest response is rendered. */
async function refreshView() {
  clearTimeout(progressTimer);
  isOutdated = true;
  if (isBusy) return;
  $("sheet").ariaBusy = isBusy = true;
  let view;
  while (isOutdated) {
    isOutdated = false;
    view = await loadCurrentView().catch((error) => ({ error }));
  }
  if (view.error && isLoadingMore) showMoreError(view.error);
  else showViewAndRestoreFocus(view);
  $("sheet").ariaBusy = isBusy = isLoadingMore = false;
  if (view.unfinished) progressTimer = setTimeout(refreshView, PROGRESS_POLL_MS);
}

/** Render another history entry, after clearing the previous entry's content. */
function handleNavigation() {
  const hadFocus = document.activeElement.closest("main, aside");
  clearTimeout(scrollTimer);
  isRestorePending = true;
  isLoadingMore = false;
  $("query").hidden = true;
  showSearchForms();
  showView({ title: isQuery(getHashParameters()) ? "Searching…" : "Loading…" });
  if (hadFocus) $("title").focus({ preventScroll: true });
  refreshView();
}

/** Apply `changes` to the parameters of the current query, and search again. */
function updateQuery(changes, options) {
  updateHash(changes, options);
  isLoadingMore = false;
  showText({ title: "Searching…", status: "\u00a0" });
  refreshView();
}

function searchAgain(feedback = getFeedback()) {
  saveScrollAndFocus();
  updateQuery(
    {
      like: getKeysWithLabel(feedback, "good").join(),
      unlike: getKeysWithLabel(feedback, "bad").join(),
    },
    { push: true },
  );
  updateHistoryState({ marks: [...feedback] });
  // On a narrow screen the query is above the results, and would fill the viewport.
  const isStacked = getComputedStyle($("query")).position === "static";
  showFeedback(); // The thumbnails of the feedback change the query's height.
  if (document.activeElement.closest(".card"))
    getCards()[0].firstChild.focus({ preventScroll: true });
  scrollTo(0, isStacked ? document.querySelector("main").offsetTop : 0);
  updateHistoryState({ scroll: scrollY });
}

function applyFilters(values) {
  saveScrollAndFocus();
  const entries = FILTER_NAMES.map((name) => [name, values.get(name)?.trim()]);
  updateQuery({ ...Object.fromEntries(entries), pages: null }, { push: true });
  showSearchForms();
}

function searchByUpload(file) {
  if (!file) return;
  saveScrollAndFocus();
  const mode = isLocating() ? "locate" : "search";
  location.hash = buildHash({ upload: addUpload(file), mode, ...getFilters() });
}

// Index polling

async function loadIndexSummary() {
  index = await fetchJson("index");
  $("collection").textContent = `${formatCount(index.images, "image")} in ${index.name}`;
}

async function pollIndex() {
  const previousVersion = index?.version;
  if (!document.hidden && !isBusy) {
    await loadIndexSummary().catch(() => {}); // The next user action reports the error.
    if (index?.version !== previousVersion) refreshView();
  }
  setTimeout(pollIndex, INDEX_POLL_MS);
}

// Event handlers

history.scrollRestoration = "manual";
addEventListener("popstate", handleNavigation);
addEventListener("click", ({ target }) => target.closest("a") && saveScrollAndFocus());
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(saveScrollAndFocus, SCROLL_DEBOUNCE_MS);
});

$("text-form").onsubmit = (event) => {
  event.preventDefault();
  saveScrollAndFocus();
  location.hash = buildHash({ text: $("text").value, ...getFilters() });
};
$("filter-form").onsubmit = (event) => {
  event.preventDefault();
  applyFilters(new FormData(event.target));
};
$("clear-filters").onclick = () => applyFilters(new Map());
$("retry").onclick = refreshView;
$("colour").oninput = () => updateQuery({ colour: $("colour").value });
$("again").onclick = () => searchAgain();
$("clear-marks").onclick = () => searchAgain(new Map());
$("marked").onclick = ({ target }) => {
  const feedback = getFeedback();
  if (!feedback.delete(target.closest("button")?.dataset.key)) return;
  $("title").focus({ preventScroll: true });
  searchAgain(feedback);
};
$("clear-box").onclick = () => {
  $("stage").focus();
  updateQuery({ box: null });
};
$("more").onclick = () => {
  if (isLoadingMore) return;
  isLoadingMore = true;
  updateHash({ pages: getPageCount(getHashParameters()) + 1 });
  refreshView();
};
$("rescan").onclick = () => fetchJson("duplicates", { again: 1 }).then(refreshView, refreshView);
for (const radio of document.getElementsByName("mode"))
  radio.onchange = () => updateQuery({ mode: radio.value });

$("sheet").onclick = ({ target }) => {
  if (!target.dataset.mark) return;
  toggleFeedback(target.closest(".card").dataset.key, target.dataset.mark, index.mark_limit);
  showFeedback();
};
$("sheet").onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const card = event.target.closest(".card");
  const mark = { y: "good", n: "bad" }[event.key.toLowerCase()];
  if (event.key.startsWith("Arrow")) {
    event.preventDefault();
    findAdjacentCard(card, event.key)?.firstChild.focus();
  }
  if (mark) card.querySelector(`[data-mark=${mark}]`)?.click();
  if (event.key.toLowerCase() === "s" && !$("feedback").hidden) searchAgain();
};

function findAdjacentCard(card, arrow) {
  const orderedCards = ["ArrowRight", "ArrowDown"].includes(arrow)
    ? getCards()
    : getCards().reverse();
  const isHorizontal = ["ArrowLeft", "ArrowRight"].includes(arrow);
  return orderedCards
    .slice(orderedCards.indexOf(card) + 1)
    .find((other) => isHorizontal || other.offsetLeft === card.offsetLeft);
}

$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  searchByUpload($("file").files[0]);
  $("file").value = "";
};
addEventListener("paste", (event) => searchByUpload(event.clipboardData.files[0]));
addEventListener("dragover", (event) => {
  event.preventDefault();
  $("dropping").hidden = !event.dataTransfer.types.includes("Files");
});
addEventListener("dragleave", () => ($("dropping").hidden = true));
addEventListener("drop", (event) => {
  event.preventDefault();
  $("dropping").hidden = true;
  searchByUpload(event.dataTransfer.files[0]);
});

handleNavigation();
setTimeout(pollIndex, INDEX_POLL_MS);
