// Calls to the server. The key lives in this module's memory and nowhere else: see app.py.

const POLL_MS = 2000;

let key = "";

export function useKey(text) {
  key = text;
}

export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The response, if it is a success. */
export async function send(path, { headers, ...options }) {
  let response;
  try {
    response = await fetch(path, { ...options, credentials: "omit", headers: { ...headers, "X-API-Key": key } });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Failure("the server does not answer", 0);
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Failure(body.message ?? `the server answered ${response.status}`, response.status);
}

export async function call(method, path, body) {
  const json = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await send(`api${path}`, { method, ...json });
  return response.status === 204 ? null : response.json();
}

export function get(path, query) {
  return call("GET", query ? `${path}?${new URLSearchParams(query)}` : path);
}

/** Run `job` now and then again and again, one run at a time, until `signal`. Returns a function that hurries it. */
export function poll(job, signal, report) {
  let wake = () => {};
  let hurried = false;
  (async () => {
    while (!signal.aborted) {
      hurried = false;
      const began = performance.now();
      if (!document.hidden) await job().then(() => report(null), report);
      // A slow answer means a busy server, which watching must not make busier.
      const rest = Math.max(POLL_MS, 4 * (performance.now() - began));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
  })();
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  return hurry;
}
