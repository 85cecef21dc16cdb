// Building the page. A string only ever becomes a text node, so stored text cannot become markup.

function fill(element, classes, children) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (name.startsWith("--")) element.style.setProperty(name, value);
      else if (name === "class") value && element.classList.add(value);
      else if (value != null && value !== false) element.setAttribute(name, value);
    }
  }
  element.append(...shown(children));
  return element;
}

const shown = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** h("a.row", {href}, "text", [more]) */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag || "div"), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

/** A function that redraws `element` when its data has changed, and leaves the focus where it was. */
export function region(element, draw) {
  let last;
  return (...data) => {
    if (last === (last = JSON.stringify(data))) return;
    const focused = document.activeElement;
    element.replaceChildren(...shown([draw(...data)]));
    if (element.contains(focused)) focused.focus({ preventScroll: true });
  };
}

export function link(page, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)));
  return `#${page}${query && "?"}${query}`;
}

export function toast(message, tone) {
  const note = h(".toast", { class: tone }, message);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), 6000);
}

export const words = (name) => name.replaceAll("_", " ");
export const number = (value) => (value ?? 0).toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const pill = (status, text = words(status)) => h("span.pill", { "data-status": status }, text);
export const empty = (title, hint) => h(".empty", h("strong", title), h("p", hint));

export function address(text) {
  const slash = text.indexOf("/") + 1;
  const id = text[0] === "~" ? text.slice(slash, slash + 8) : text.slice(slash);
  return h("span.address", { title: text }, h("span", text.slice(0, slash)), h("bdi", id));
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(1, Math.round(seconds * 1000))} ms`;
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ].find(([size]) => seconds >= size);
  return `${(seconds / size).toFixed(unit === "s" ? 1 : 0)} ${unit}`;
}

/** A time, relative to now. `tick` keeps all of them true. */
export function when(at) {
  return h("time", { "data-at": at, title: new Date(at * 1000).toLocaleString() }, relative(at));
}

export function tick() {
  for (const time of document.querySelectorAll("time[data-at]")) time.textContent = relative(time.dataset.at);
}

function relative(at) {
  const passed = Date.now() / 1000 - at;
  if (passed < -5) return `in ${duration(-passed)}`;
  return passed < 60 ? "just now" : `${duration(passed)} ago`;
}

/** An object as rows of names and values; anything else as text. */
export function data(value) {
  if (value?.constructor !== Object) return value == null || value === "" ? null : h(".text", asText(value));
  const rows = Object.entries(value).map(([name, each]) => [h("dt", name), h("dd", asText(each))]);
  return rows.length ? h("dl.fields", rows) : null;
}

export const stats = (figures) =>
  h(
    "dl.stats",
    Object.entries(figures).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))),
  );

/** A bar of `[kind, tokens]` parts, out of `whole`. */
export function bar(parts, whole) {
  const sum = parts.reduce((total, [, tokens]) => total + tokens, 0);
  const share = (tokens) => `${(100 * tokens) / Math.max(whole ?? 0, sum, 1)}%`;
  return h(
    ".bar",
    parts.map(([kind, tokens]) => tokens > 0 && h("i", { "data-part": kind, "--share": share(tokens) })),
  );
}
