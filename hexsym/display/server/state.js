// All page state is stored in the browser's history, so Back, Forward and reload preserve it.
//
// The URL hash describes the view, and identifies images by content key:
//   group | with | duplicates | image, copy | upload | text
//   mode, box, colour, like, unlike, pages, directory, since, until, camera
// `history.state` holds what a bookmark does not need:
//   marks (relevance feedback, including labels not yet submitted), scroll, focus

export const getHashParameters = () => new URLSearchParams(location.hash.slice(1));
export const buildHash = (parameters) =>
  `#${new URLSearchParams(parameters)}`.replaceAll("%2C", ",");
export const getHistoryState = () => history.state ?? {};

export const FILTER_NAMES = ["directory", "since", "until", "camera"];

/** Return the active filters, which a new query inherits. */
export function getFilters() {
  const entries = [...getHashParameters()];
  return Object.fromEntries(entries.filter(([name]) => FILTER_NAMES.includes(name)));
}

export function updateHistoryState(state) {
  history.replaceState({ ...getHistoryState(), ...state }, "");
}

/** Update the URL hash; an empty value deletes its parameter. `push` adds a history entry. */
export function updateHash(changes, { push = false } = {}) {
  const parameters = getHashParameters();
  for (const [name, value] of Object.entries(changes)) {
    if (value) parameters.set(name, value);
    else parameters.delete(name);
  }
  const isNewEntry = push && buildHash(parameters) !== buildHash(getHashParameters());
  history[isNewEntry ? "pushState" : "replaceState"](history.state, "", buildHash(parameters));
}

/** Return the relevance feedback of the current results: key -> "good" or "bad". */
export function getSubmittedFeedback() {
  const parseKeys = (name) => getHashParameters().get(name)?.split(",").filter(isImageKey) ?? [];
  return new Map([
    ...parseKeys("like").map((key) => [key, "good"]),
    ...parseKeys("unlike").map((key) => [key, "bad"]),
  ]);
}

export function getFeedback() {
  return new Map(getHistoryState().marks ?? getSubmittedFeedback());
}

/** Set or clear an image's `label`. Beyond `maxCount` images per label, the oldest is dropped. */
export function toggleFeedback(key, label, maxCount) {
  const feedback = getFeedback();
  const previousLabel = feedback.get(key);
  feedback.delete(key);
  if (previousLabel !== label) feedback.set(key, label);
  for (const oldKey of getKeysWithLabel(feedback, label).slice(0, -maxCount))
    feedback.delete(oldKey);
  updateHistoryState({ marks: [...feedback] });
}

export function getKeysWithLabel(feedback, label) {
  return [...feedback.keys()].filter((key) => feedback.get(key) === label);
}

export function isImageKey(text) {
  return /^[0-9a-f]{16}$/.test(text);
}
