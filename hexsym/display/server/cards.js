// Result cards. File names are inserted only as text nodes and attribute values, never as HTML.

import { buildHash, getFilters } from "./state.js";

export function createElement(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children);
  return node;
}

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function getBoxCorners([x, y, width, height]) {
  return [
    [x, y],
    [x + width, y],
    [x + width, y + height],
    [x, y + height],
  ];
}

/** Draw the polygon `points`, in full-size pixels, on the SVG that overlays the image's preview. */
export function drawOutline(svg, image, points) {
  svg.setAttribute("viewBox", `0 0 ${image.width} ${image.height}`);
  svg.replaceChildren(
    ...(points ? ["halo", "line"] : []).map((className) => {
      const polygon = document.createElementNS(svg.namespaceURI, "polygon");
      polygon.setAttribute("class", className);
      polygon.setAttribute("points", points.join(" "));
      return polygon;
    }),
  );
  return svg;
}

export function createPreview(image, side) {
  const src = `${image.picture}&side=${side}`;
  return createElement("img", { loading: "lazy", alt: "", draggable: false, src });
}

export function createDetail(text) {
  return createElement("span", { className: "detail" }, text);
}

function createCard(href, ...children) {
  return createElement("li", { className: "card" }, createElement("a", { href }, ...children));
}

/** Return the title of an unlabelled group. */
export function formatGroupTitle(typicalImage) {
  return `Pictures like ${typicalImage.path.split("/").at(-1)}`;
}

/** Each fit renumbers unlabelled groups, so the link identifies one by its typical images. */
export function buildGroupLink(group, labelled) {
  return buildHash(labelled ? { group: group.name } : { with: group.covers.map(({ key }) => key) });
}

export function createGroupCard(group, labelled) {
  const covers = group.covers.map((image) => createPreview(image, 240));
  return createCard(
    buildGroupLink(group, labelled),
    createElement("span", { className: "frame mosaic" }, ...covers),
    createElement("strong", {}, labelled ? group.name : formatGroupTitle(group.covers[0])),
    " ",
    createDetail(formatCount(group.images, "image")),
  );
}

export function createImageCard(
  image,
  {
    side = 320,
    name = image.caption,
    points = image.corners ?? (image.box && getBoxCorners(image.box)),
    badge = image.present ? null : ["warn", "file missing or changed"],
  } = {},
) {
  const preview = createPreview(image, side);
  const frame = createElement("span", { className: "frame" }, preview);
  preview.onerror = () =>
    preview.replaceWith(createElement("span", { className: "gap" }, "No picture"));
  if (points) {
    frame.append(
      drawOutline(document.createElementNS("http://www.w3.org/2000/svg", "svg"), image, points),
    );
  }
  if (badge) frame.append(createElement("span", { className: `badge ${badge[0]}` }, badge[1]));
  const node = createCard(
    buildHash({ image: image.key, ...(image.copy && { copy: image.copy }), ...getFilters() }),
    frame,
    createElement("span", { className: "name" }, name),
  );
  node.firstChild.title = image.path;
  node.dataset.key = image.key;
  return node;
}

function createCaptureDetails({ date, camera }) {
  const text = [date?.slice(0, 10), camera].filter(Boolean).join(" · ");
  return text ? [createDetail(text)] : [];
}

export function createMatchCard(match) {
  const createButton = (mark, symbol, label) => {
    const node = createElement(
      "button",
      { className: mark, title: label, ariaLabel: label },
      symbol,
    );
    node.dataset.mark = mark;
    return node;
  };
  const node = createImageCard(match);
  node.append(
    ...createCaptureDetails(match),
    createElement(
      "span",
      { className: "row" },
      createDetail(match.score.toFixed(3)),
      createButton("good", "✓", "Right"),
      createButton("bad", "✗", "Wrong"),
    ),
  );
  return node;
}

/** Create a thumbnail button that removes an image's relevance feedback. */
export function createFeedbackButton([key, mark]) {
  const label = `Undo this “${mark === "good" ? "right" : "wrong"}” mark`;
  const preview = createPreview({ picture: `/api/images/${key}/picture?v=${key}` }, 96);
  preview.onerror = () => preview.replaceWith("gone");
  const symbol = createElement("span", { className: "badge" }, mark === "good" ? "✓" : "✗");
  const node = createElement(
    "button",
    { className: `frame ${mark}`, title: label, ariaLabel: label },
    preview,
    symbol,
  );
  Object.assign(node.dataset, { key, mark });
  return node;
}

export function createLocationCard(match, isQuery) {
  const rotation = Math.round(match.turn);
  const node = createImageCard(match, { side: 800, name: match.path });
  node.append(
    createElement("strong", {}, `score ${match.score.toFixed(2)}`),
    ...createCaptureDetails(match),
    createDetail(
      [
        isQuery && "the query itself",
        `box ${match.box.join(", ")}`,
        `scale ${match.scale.toFixed(2)}`,
        rotation && `turned ${rotation}°`,
        match.mirrored && "mirrored",
        match.copies.length && `also in ${formatCount(match.copies.length, "identical file")}`,
      ]
        .filter(Boolean)
        .join(" · "),
    ),
  );
  return node;
}
