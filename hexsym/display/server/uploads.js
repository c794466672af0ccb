// Recent uploads, stored in IndexedDB so that they survive a reload. The server stores none.

import { fetchJson } from "./api.js";

const MAX_UPLOAD_COUNT = 8;
const uploadCache = new Map(); // key -> {file, preview}

function awaitRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openObjectStore(mode) {
  const request = indexedDB.open("hexsym");
  request.onupgradeneeded = () => request.result.createObjectStore("uploads");
  const database = await awaitRequest(request);
  const uploads = database.transaction("uploads", mode).objectStore("uploads");
  database.close(); // once the transaction has ended
  return uploads;
}

async function storeUpload(key, file) {
  const uploads = await openObjectStore("readwrite");
  uploads.put(file, key);
  for (const oldKey of (await awaitRequest(uploads.getAllKeys())).slice(0, -MAX_UPLOAD_COUNT))
    uploads.delete(oldKey);
}

/** Register `file`, and return the key that identifies it in the URL hash. */
export function addUpload(file) {
  const key = String(Date.now());
  uploadCache.set(key, { file, isNew: true });
  if (uploadCache.size > MAX_UPLOAD_COUNT) uploadCache.delete(uploadCache.keys().next().value);
  return key;
}

/** Return an upload's file, name, oriented size and preview URL. */
export async function loadUpload(key, maxBytes) {
  const upload = uploadCache.get(key) ?? {
    file: await openObjectStore("readonly")
      .then((uploads) => awaitRequest(uploads.get(key)))
      .catch(() => null),
  };
  if (!upload.file)
    throw new Error("This browser no longer has that upload. Choose the image again.");
  uploadCache.set(key, upload);
  const { name, size } = upload.file;
  if (size > maxBytes)
    throw new Error(
      `${name} is larger than the limit of ${maxBytes >> 20} MiB. Use a smaller copy.`,
    );
  if (upload.isNew) {
    // Copy the bytes, because the file may be modified or moved later.
    const bytes = await upload.file.arrayBuffer().catch(() => {
      throw new Error(`${name} cannot be read. It may be a folder, or have been moved.`);
    });
    const file = new File([bytes], name);
    Object.assign(upload, { file, preview: await fetchJson("preview", {}, file), isNew: false });
    await storeUpload(key, file).catch(() => {}); // Without storage, only a reload loses it.
  }
  upload.preview ??= await fetchJson("preview", {}, upload.file);
  return { ...upload.preview, name, file: upload.file };
}
