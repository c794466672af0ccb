// Loading, caching and drawing of the tiles of an image's layers.

import { fetchResponse } from "./api.js";

const MAX_CACHED_TILES = 400;

/**
 * A layer is { name, level, stride, parameters, version }, where `stride` is the size of a tile's
 * pixel in image pixels. A tile is drawn until a newer or finer one replaces it.
 */
export class TileCache {
  #entries = new Map(); // in order of use

  constructor(viewport, tileSize) {
    this.viewport = viewport;
    this.tileSize = tileSize;
  }

  /** Return the tiles of `layer` that are in view, nearest to the image point `focus` first. */
  listVisible(layer, focus = this.viewport.centre) {
    const { canvas, size } = this.viewport;
    const extent = this.tileSize << layer.level;
    const low = this.viewport.toImage([0, 0]);
    const high = this.viewport.toImage([canvas.clientWidth, canvas.clientHeight]);
    const [columns, rows] = size.map((length, axis) => {
      const first = Math.max(Math.floor(low[axis] / extent), 0);
      const count = Math.ceil(Math.min(high[axis], length) / extent) - first;
      return Array.from({ length: count }, (_, index) => first + index);
    });
    const tiles = rows.flatMap((row) =>
      columns.map((column) => {
        const [x, y] = [column * extent, row * extent];
        const key = [layer.name, layer.parameters.image, layer.level, row, column].join();
        const distance = Math.hypot(x + extent / 2 - focus[0], y + extent / 2 - focus[1]);
        return { layer, key, row, column, x, y, distance };
      }),
    );
    return tiles.sort((first, second) => first.distance - second.distance);
  }

  isCurrent(tile) {
    const entry = this.#entries.get(tile.key);
    return entry?.version === tile.layer.version && entry?.stride <= tile.layer.stride;
  }

  async load(tile) {
    const { layer, key, row, column } = tile;
    const parameters = { ...layer.parameters, level: layer.level, row, column };
    const response = await fetchResponse(`tiles/${layer.name}`, parameters);
    const bitmap = await createImageBitmap(await response.blob());
    this.#remove(key);
    this.#entries.set(key, { bitmap, version: layer.version, stride: layer.stride });
    if (this.#entries.size > MAX_CACHED_TILES) this.#remove(this.#entries.keys().next().value);
  }

  /** Draw `layer` on a context whose coordinates are image pixels. */
  draw(context, layer) {
    const matrix = context.getTransform();
    context.resetTransform();
    for (const { key, x, y } of this.listVisible(layer)) {
      const entry = this.#entries.get(key);
      if (!entry) continue;
      this.#entries.delete(key);
      this.#entries.set(key, entry);
      // Edges are rounded to device pixels, or seams would show between translucent tiles.
      const { width, height } = entry.bitmap;
      const [left, top, right, bottom] = [
        matrix.a * x + matrix.e,
        matrix.d * y + matrix.f,
        matrix.a * (x + width * entry.stride) + matrix.e,
        matrix.d * (y + height * entry.stride) + matrix.f,
      ].map(Math.round);
      context.imageSmoothingEnabled = entry.stride > 1 || matrix.a < 1;
      context.drawImage(entry.bitmap, left, top, right - left, bottom - top);
    }
    context.setTransform(matrix);
  }

  #remove(key) {
    this.#entries.get(key)?.bitmap.close();
    this.#entries.delete(key);
  }
}
