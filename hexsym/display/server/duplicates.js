// The duplicates view, with its "not duplicates" decisions.

import { fetchJson, fetchPages } from "./api.js";
import {
  createDetail,
  createElement,
  createImageCard,
  createPreview,
  formatCount,
  getBoxCorners,
} from "./cards.js";
import { MAX_RESULT_COUNT, getPageCount } from "./views.js";

const PAGE_SIZE = 12;

let lastDecision = null; // { parameters, message }; without parameters, it cannot be undone
let refreshView = null;

// Files may have been deleted in another window, which does not change the index.
addEventListener("focus", () => document.querySelector(".copies") && refreshView());

/** Load the view. `refresh` reloads it. */
export async function loadDuplicatesView(parameters, refresh) {
  refreshView = refresh;
  const count = PAGE_SIZE * getPageCount(parameters);
  const result = await fetchPages("duplicates", {}, "groups", count, MAX_RESULT_COUNT);
  if (result.progress) {
    const { task, done, total } = result.progress;
    const steps = [done, ...(total ? [total] : [])].map((number) => number.toLocaleString("en"));
    return {
      title: "Looking for duplicates…",
      status: `${task}: ${steps.join(" of ")}. You can search meanwhile.`,
      unfinished: true,
    };
  }
  return {
    title: result.total ? "Duplicates" : "No duplicates found",
    status: createSummary(result),
    kind: "copies",
    cards: result.groups.map(createGroup),
    more: result.total > result.groups.length,
  };
}

function createSummary(result) {
  const { total, redundant, derived, command } = result;
  const createCommand = (text, code) =>
    createElement("span", { className: "command" }, text, createElement("code", {}, code));
  const lines = [
    total > 0 && `${formatCount(total, "group")}. This page changes no image file. `,
    total > 0 && !(redundant || derived) && "No file is redundant or derived. ",
    result.remarks.join(" "),
    redundant > 0 &&
      createCommand(
        `${formatCount(redundant, "redundant file")} (${formatCount(result.bytes, "byte")}), ` +
          "proven to hold nothing new. To move:",
        command,
      ),
    derived > 0 &&
      createCommand(
        `${formatCount(derived, "derived file")} (${formatCount(result.derived_bytes, "byte")}), ` +
          "judged to be resized or recompressed. To move both types, after review:",
        `${command} --derived`,
      ),
    lastDecision && createDecisionNotice(lastDecision),
  ];
  return createElement("span", {}, ...lines.filter(Boolean));
}

function createDecisionNotice({ parameters, message }) {
  const dismiss = () => {
    lastDecision = null;
    refreshView();
  };
  return createElement(
    "span",
    { className: "decision row" },
    createElement("span", {}, message),
    parameters ? createButton("Undo", () => postDecision({ ...parameters, undo: 1 })) : "",
    createButton("Close", dismiss),
  );
}

function createButton(label, onclick) {
  return createElement("button", { onclick }, label);
}

async function postDecision(parameters, message) {
  try {
    await fetchJson("duplicates/distinct", parameters, new Blob());
    lastDecision = message && { parameters, message };
  } catch (error) {
    lastDecision = { message: `Not recorded: ${error.message}` };
  }
  refreshView();
}

function createGroup({ members }) {
  const files = members.filter(({ kind }) => kind !== "link");
  const [original] = members;
  const separateAll = () =>
    postDecision(
      { images: files.map(({ key }) => key).join() },
      `Recorded: the files grouped with ${original.caption} are not duplicates.`,
    );
  const separateOne = ({ key, kind, caption }) => {
    const otherKeys = new Set(files.map((file) => file.key)).difference(new Set([key]));
    const others = kind === "identical" ? key : [...otherKeys].join();
    postDecision({ images: key, others }, `Recorded: ${caption} is not a duplicate.`);
  };
  const cards = members.map((member) => {
    const card = createMemberCard(member, original);
    if (files.length > 2 && member !== original && files.includes(member))
      card.append(createButton("Not a duplicate", () => separateOne(member)));
    return card;
  });
  return createElement(
    "li",
    {},
    createElement(
      "div",
      { className: "row" },
      createElement("h3", { title: original.path }, original.caption),
      createButton("These are not duplicates", separateAll),
    ),
    createElement("ul", { className: "sheet" }, ...cards),
  );
}

function createMemberCard(member, original) {
  const card = createImageCard(member, {
    side: 480,
    points: member.difference && getBoxCorners(member.difference),
    badge: member.stale ? ["warn", member.stale] : [member.style, member.kind],
  });
  const status = member.stale ? "Index it again" : member.status;
  card.append(createElement("strong", {}, status), ...member.details.map(createDetail));
  if (member.close_ups && !member.stale && !original.stale) {
    const createCloseUp = ({ picture }, box, caption) =>
      createElement("span", {}, createPreview({ picture: `${picture}&box=${box}` }, 320), caption);
    const [box, originalBox] = member.close_ups;
    card.append(
      createElement(
        "span",
        { className: "close-ups" },
        createCloseUp(member, box, "here"),
        createCloseUp(original, originalBox, "in the original"),
      ),
    );
  }
  return card;
}
