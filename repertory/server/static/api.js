// Talking to the server. The token stays in this tab and travels in a header, so no other site can use it.

import { toast } from "./dom.js";

export const server = { readOnly: true };

async function request(operation, address, options, query = {}) {
  const token = sessionStorage.getItem("token");
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const path = address ? `actors/${encodeURIComponent(address)}/${operation}` : operation;
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`api/${path}?${search}`, { headers, ...options });
  if (response.ok) return response;
  const { error } = await response.json();
  throw Object.assign(new Error(), error);
}

// An approver must see a 64-bit id as it is, and a JavaScript number would round it.
const exact = (_, value, { source } = {}) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(source) : value;

export const parse = (text) => JSON.parse(text, exact);

export function parseOrText(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export async function get(operation, address, query) {
  return parse(await (await request(operation, address, {}, query)).text());
}

/** Most operations answer only when the execution rests, so pages look again before that too. */
export async function act(operation, address, body = {}) {
  setTimeout(refresh, 150);
  try {
    return await (await request(operation, address, { method: "POST", body: JSON.stringify(body) })).json();
  } catch (error) {
    toast(error.message, "bad");
  } finally {
    refresh();
  }
}

export const refresh = () => dispatchEvent(new Event("refresh"));

/** Run `load` now, every two seconds and on `refresh`, one run at a time, until `signal` aborts. */
export async function live(signal, load) {
  let wake = () => {};
  addEventListener("refresh", () => wake(), { signal });
  await load();
  (async () => {
    while (!signal.aborted) {
      const due = new Promise((resolve) => setTimeout((wake = resolve), 2000));
      if (!document.hidden)
        await load().then(
          () => connected(true),
          (error) => connected(!!error.code),
        );
      await due;
    }
  })();
}

const connected = (yes) => document.body.classList.toggle("offline", !yes);

/** Server-sent events through fetch, since EventSource cannot send a header. */
export async function follow(address, signal, onEvent) {
  while (!signal.aborted) {
    try {
      const response = await request("events", address, { signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let chunk, rest = ""; !(chunk = await reader.read()).done;) {
        const lines = (rest + chunk.value).split("\n");
        rest = lines.pop();
        for (const line of lines) if (line.startsWith("data: ")) onEvent(JSON.parse(line.slice(6)));
      }
    } catch {
      // Polling carries on meanwhile.
    }
    await new Promise((resolve) => setTimeout(resolve, 3000));
  }
}
