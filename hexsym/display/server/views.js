// Each loader fetches the data for the URL hash, and returns a description of the view.

import { fetchJson, fetchPages } from "./api.js";
import {
  createElement,
  createGroupCard,
  buildGroupLink,
  createImageCard,
  formatGroupTitle,
  createLocationCard,
  createMatchCard,
  formatCount,
} from "./cards.js";
import { getFilters, getKeysWithLabel, getSubmittedFeedback } from "./state.js";

const PAGE_SIZE = 48;
export const MAX_RESULT_COUNT = 480;

const isFiltered = () => Object.keys(getFilters()).length > 0;
export const getPageCount = (parameters) => Math.max(1, parseInt(parameters.get("pages")) || 1);

export async function loadGroupsView(parameters) {
  const count = PAGE_SIZE * getPageCount(parameters);
  const { groups, labelled } = await fetchJson("groups");
  return {
    title: groups.length ? "Browse by group" : "This index holds no images yet",
    status: groups.length
      ? "Open a group and pick an image, or drop or paste one of your own anywhere on this page."
      : "Add some with “hexsym index FOLDER --index INDEX”. They will appear here.",
    kind: "groups",
    cards: groups.slice(0, count).map((group) => createGroupCard(group, labelled)),
    more: groups.length > count,
  };
}

export async function loadGroupView(parameters) {
  const selector = { group: parameters.get("group"), with: parameters.get("with") };
  const { images, total } = await fetchPages(
    "images",
    selector,
    "images",
    PAGE_SIZE * getPageCount(parameters),
    MAX_RESULT_COUNT,
  );
  return {
    title: selector.group ?? formatGroupTitle(images[0]),
    status: `${formatCount(total, "image")}, the most typical first. Pick one to search with it.`,
    cards: images.map((image) => createImageCard(image)),
    more: total > images.length,
  };
}

export async function loadSearchView(parameters, query, file) {
  const k = Math.min(PAGE_SIZE * getPageCount(parameters), MAX_RESULT_COUNT);
  const feedback = getSubmittedFeedback();
  const joinKeys = (mark) => getKeysWithLabel(feedback, mark).join() || null;
  const options = {
    k,
    text: parameters.get("text"),
    copy: parameters.get("copy"),
    colour: parameters.get("colour"),
    like: joinKeys("good"),
    unlike: joinKeys("bad"),
  };
  const response = await fetchJson("search", { ...query, ...options }, file);
  const { results, category, missing, text, warning } = response;
  const { groups, labelled } = category ? await fetchJson("groups") : { groups: [] };
  const group = groups.find(({ name }) => name === category);
  const feedbackCount = feedback.size - missing.length;
  let emptyMessage = "The index has nothing to show.";
  if (feedbackCount) emptyMessage = "Every image is marked wrong. Undo a mark, or clear them.";
  if (isFiltered()) emptyMessage = "No image passes the filters.";
  const status = [
    results.length
      ? `${formatCount(results.length, "image")}, the most alike first.`
      : emptyMessage,
    feedbackCount && results.length && `Refined by ${formatCount(feedbackCount, "mark")}.`,
    missing.length && `${formatCount(missing.length, "marked image")} no longer in the index.`,
    warning,
  ]
    .filter(Boolean)
    .join(" ");
  const groupAnchor =
    group &&
    createElement(
      "a",
      { href: buildGroupLink(group, labelled) },
      labelled
        ? `It looks like “${group.name}”`
        : `See its group of ${formatCount(group.images, "look-alike")}`,
      " →",
    );
  return {
    title: text ? `Images of “${text}”` : "Similar images",
    status: groupAnchor ? createElement("span", {}, status, " ", groupAnchor) : status,
    cards: results.map(createMatchCard),
    more: results.length === k && k < MAX_RESULT_COUNT,
  };
}

export async function loadLocateView(parameters, query, file) {
  const { results, obstacle, warning = "" } = await fetchJson("locate", query, file);
  const outcome = obstacle ? "Nothing to hold on to" : "No source found";
  const explanation = obstacle
    ? `Try another image or box: ${obstacle}.`
    : `No ${isFiltered() ? "image that passes the filters" : "indexed image"} contains this picture. ` +
      "If it is one part of a screenshot, drag a box around it.";
  const status = results.length ? "The yellow outline shows where the query lies." : explanation;
  return {
    title: results.length ? `Found in ${formatCount(results.length, "image")}` : outcome,
    status: `${status} ${warning}`.trim(),
    kind: "large",
    cards: results.map((match) => createLocationCard(match, match.key === query.image)),
  };
}
