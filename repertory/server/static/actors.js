// The list of actors.

import { get, live, refresh } from "./api.js";
import { address, empty, h, link, pill, region, when, words } from "./dom.js";

const PAGE = 50;
const STATUSES = ["running", "suspended", "resolution_required", "waiting", "retrying", "blocked", "idle"];

/** The index finds prefixes, so a bare id is looked for under every definition. */
async function search(text, status, after) {
  const names = text && !text.includes("/") ? Object.keys((await get("info")).definitions) : [];
  const prefixes = [text, ...names.filter((name) => !name.startsWith(text)).map((name) => `${name}/${text}`)];
  const pages = await Promise.all(
    prefixes.map((prefix) => get("actors", null, { prefix, status, after, limit: PAGE + 1 })),
  );
  return pages.flat().sort((a, b) => (a.address < b.address ? -1 : 1));
}

function row(actor) {
  return h(
    "a.row.actor",
    { href: link("actor", { address: actor.address }) },
    address(actor.address),
    h("span.muted", actor.kind),
    h("span", pill(actor.status)),
    h(
      "span.muted.clip",
      actor.reason ||
        (actor.pending && "a call waits for a person") ||
        (actor.due && ["wakes ", when(actor.due)]),
    ),
    h("span.muted.end", when(actor.updated)),
  );
}

export async function actorsPage({ text = "", status, after }, signal) {
  const [list, chips] = [h(".card"), h(".chips")];
  const here = (changes) => link("actors", { text: text || null, status, ...changes });
  const drawChips = region(chips, () =>
    [undefined, ...STATUSES].map((each) =>
      h("a", { href: here({ status: each }), class: each === status && "here" }, words(each ?? "all")),
    ),
  );
  const drawList = region(list, (actors) => [
    h(
      ".row.actor.head",
      ["Address", "Kind", "Status", "Why"].map((name) => h("span", name)),
      h("span.end", "Last active"),
    ),
    actors.slice(0, PAGE).map(row),
    !actors.length &&
      empty(
        "No actors here",
        text || status ? "Nothing matches this search." : "An address appears with its first message.",
      ),
    actors.length > PAGE && h("a.more", { href: here({ after: actors[PAGE - 1].address }) }, "Next page"),
  ]);
  const oninput = (event) => {
    [text, after] = [event.target.value, undefined];
    history.replaceState(null, "", here());
    refresh();
  };
  await live(signal, async () => {
    drawChips(text);
    drawList(await search(text, status, after), text);
  });
  const placeholder = "Search by the start of an address or id";
  const input = h("input.search", {
    type: "search",
    value: text,
    placeholder,
    "aria-label": placeholder,
    oninput,
  });
  return h("section", h("h1", "Actors"), h(".toolbar", input, chips), list);
}
