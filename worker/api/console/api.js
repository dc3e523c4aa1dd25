// HTTP client for the worker's API. Every failure throws an ApiError whose message can be shown to the user.

const MAX_PARAMETER_BYTES = 1000;
const MESSAGES_BY_STATUS = {
  401: "The token is missing or wrong. Reload the page, and give it as the password.",
  502: "A proxy could not reach the worker.",
  504: "A proxy gave up waiting for the worker.",
};

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function requestJson(path, timeoutSeconds, options = {}) {
  let response, body;
  try {
    // `path` is relative, so that a proxy can serve the console under a prefix. `location.origin` omits any password in the URL.
    const url = new URL(path, location.origin + location.pathname);
    response = await fetch(url, { signal: AbortSignal.timeout(timeoutSeconds * 1000), ...options });
    body = response.headers.get("Content-Type")?.startsWith("application/json") && (await response.json());
  } catch (error) {
    const isTimeout = error.name === "TimeoutError";
    throw new ApiError(isTimeout ? `The worker has not answered in ${timeoutSeconds} seconds.` : "The worker cannot be reached. Is it running?");
  }
  if (response.ok && body) return body;
  const fallbackMessage = `Something other than the worker answered, such as a proxy or its login page (HTTP ${response.status}).`;
  throw new ApiError(MESSAGES_BY_STATUS[response.status] ?? body?.error ?? fallbackMessage, response.status);
}

export async function getJson(path, parameters = {}, timeoutSeconds = 15) {
  if (Object.values(parameters).some((value) => new Blob([value]).size > MAX_PARAMETER_BYTES)) {
    throw new ApiError("That is too long to look up. Try a few words of it.", 400);
  }
  return requestJson(`v1/${path}?${new URLSearchParams(parameters)}`, timeoutSeconds);
}

export const postJson = (path, body) =>
  requestJson(`v1/${path}`, 30, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

// A rejection handler that returns null for a 404 and rethrows any other error.
export function ignoreNotFound(error) {
  if (error.status !== 404) throw error;
  return null;
}
