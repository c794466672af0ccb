// Drawing a box on the query, by pointer or keyboard. Boxes are [x, y, width, height] in the
// image's full-size pixels, after EXIF orientation.

import { getBoxCorners, drawOutline } from "./cards.js";

const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};
const MIN_DRAG_PIXELS = 6; // in screen pixels; a shorter drag is a click
const KEY_STEP_COUNT = 20;

const clamp = (value, low, high) => Math.max(low, Math.min(high, Math.round(value)));

/**
 * Enable box drawing on `stage`. Calls `onChange(box or null)`; returns a setter `(image, box)`.
 * Touch input scrolls the page, unless `drawButton` has been pressed first.
 */
export function createBoxEditor(stage, drawButton, onChange) {
  const svg = stage.querySelector("svg");
  let image = null;
  let box = null;
  let pointerDownEvent = null;

  const drawBox = (visibleBox) => drawOutline(svg, image, visibleBox && getBoxCorners(visibleBox));

  function setDrawMode(isEnabled) {
    drawButton.ariaPressed = stage.classList.toggle("armed", isEnabled);
  }

  function getImagePoint(event) {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(
      svg.getScreenCTM().inverse(),
    );
    return [clamp(point.x, 0, image.width), clamp(point.y, 0, image.height)];
  }

  function getDraggedBox(event) {
    const [[x, y], [u, v]] = [getImagePoint(pointerDownEvent), getImagePoint(event)];
    const [width, height] = [Math.abs(u - x), Math.abs(v - y)];
    const isDrag = Math.min(width, height) * svg.getScreenCTM().a >= MIN_DRAG_PIXELS;
    return isDrag ? [Math.min(x, u), Math.min(y, v), width, height] : box;
  }

  function moveBox([directionX, directionY], resize) {
    const [imageWidth, imageHeight] = [image.width, image.height];
    if (!box)
      return [
        imageWidth >> 2,
        imageHeight >> 2,
        Math.ceil(imageWidth / 2),
        Math.ceil(imageHeight / 2),
      ];
    const [x, y, width, height] = box;
    const [stepX, stepY] = [
      Math.ceil(imageWidth / KEY_STEP_COUNT),
      Math.ceil(imageHeight / KEY_STEP_COUNT),
    ];
    const [dx, dy] = [directionX * stepX, directionY * stepY];
    return resize
      ? [x, y, clamp(width + dx, 1, imageWidth - x), clamp(height + dy, 1, imageHeight - y)]
      : [
          clamp(x + dx, 0, imageWidth - width),
          clamp(y + dy, 0, imageHeight - height),
          width,
          height,
        ];
  }

  function commitBox(newBox) {
    pointerDownEvent = null;
    drawBox(newBox);
    if (String(newBox) === String(box)) return;
    setDrawMode(false);
    onChange((box = newBox));
  }

  drawButton.onclick = () => setDrawMode(!stage.classList.contains("armed"));
  stage.onpointerdown = (event) => {
    if (event.button !== 0 || (event.pointerType === "touch" && !stage.classList.contains("armed")))
      return;
    pointerDownEvent = event;
    stage.setPointerCapture(event.pointerId);
  };
  stage.onpointermove = (event) => void (pointerDownEvent && drawBox(getDraggedBox(event)));
  stage.onpointerup = (event) => void (pointerDownEvent && commitBox(getDraggedBox(event)));
  stage.onpointercancel = () => commitBox(box);
  stage.onkeydown = (event) => {
    if (event.key === "Escape") commitBox(null);
    if (event.key in ARROW_DIRECTIONS && !event.altKey && !event.metaKey) {
      event.preventDefault();
      commitBox(moveBox(ARROW_DIRECTIONS[event.key], event.shiftKey));
    }
  };

  return (newImage, initialBox) => {
    [image, box] = [newImage, initialBox];
    if (!pointerDownEvent) drawBox(box);
  };
}
