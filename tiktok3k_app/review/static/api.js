// Requests to the review server. A failure is an Error with the server's message and the HTTP `status`.

const UNREACHABLE_MESSAGE =
  "The review server is not responding. Run `tiktok3k review` again, and open the URL that it prints.";

async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw Object.assign(new Error(UNREACHABLE_MESSAGE), { status: 0 });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: `HTTP ${response.status} for ${url}` }));
  throw Object.assign(new Error(body.error), { status: response.status });
}

export async function getJson(path, parameters = {}) {
  return (await sendRequest(`/api/${path}?${new URLSearchParams(parameters)}`)).json();
}

export async function postJson(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await sendRequest(`/api/${path}`, options)).json();
}

export async function fetchMedia(mediaType, clipId) {
  return (await sendRequest(`/media/${mediaType}/${clipId}`)).blob();
}

/**
 * Wrap the async function `task` so that one run is in flight at a time. Calls during a run share one
 * further run, so each call resolves after a run that started later than the call.
 */
export function coalesceCalls(task) {
  let lastRun = Promise.resolve();
  let queuedRun = null;
  const startRun = () => {
    queuedRun = null;
    return task();
  };
  return () => (queuedRun ??= lastRun = lastRun.then(startRun, startRun));
}
