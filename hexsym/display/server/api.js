// Requests to the server's JSON API.

/** A network or server error, for which a retry may succeed. */
export class TransientError extends Error {}

/** Fetch an endpoint. An error that the server sent has its HTTP `status`. */
export async function fetchResponse(endpoint, parameters = {}, body = undefined) {
  const definedEntries = Object.entries(parameters).filter(([, value]) => value !== null);
  const response = await fetch(`api/${endpoint}?${new URLSearchParams(definedEntries)}`, {
    method: body ? "POST" : "GET",
    body,
  }).catch(() => {
    throw new TransientError("The server does not answer. Is hexsym still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json();
  const ErrorType = response.status >= 500 ? TransientError : Error;
  throw Object.assign(new ErrorType(error), { status: response.status });
}

export async function fetchJson(endpoint, parameters = {}, body = undefined) {
  return (await fetchResponse(endpoint, parameters, body)).json();
}

/** Fetch up to `count` items of the paginated list `field`, `pageSize` per request. */
export async function fetchPages(endpoint, parameters, field, count, pageSize) {
  const items = [];
  for (;;) {
    const limit = Math.min(count - items.length, pageSize);
    const page = await fetchJson(endpoint, { ...parameters, offset: items.length, limit });
    items.push(...(page[field] ?? []));
    if (!page[field]?.length || items.length >= Math.min(count, page.total))
      return { ...page, [field]: items };
  }
}
