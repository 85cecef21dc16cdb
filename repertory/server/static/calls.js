// Model calls: what each was sent, and what was left out.

import { heading } from "./actor.js";
import { get, live, parse } from "./api.js";
import {
  address as addressOf,
  bar,
  count,
  duration,
  empty,
  h,
  link,
  number,
  pill,
  region,
  stats,
  when,
} from "./dom.js";

const PAGE = 50;
const total = (items) => items.reduce((sum, item) => sum + item.tokens, 0);
export const tokensOf = (call) =>
  call.budget ? `${number(call.tokens)} of ${number(call.budget)} tokens` : count(call.tokens, "token");

function row(address, call, most) {
  return h(
    "a.row.call",
    { href: link("call", { address, position: call.position }) },
    h(
      "span.clip",
      h("code", call.model),
      call.summarises && pill("waiting", "summary"),
      call.failure && pill("failed"),
    ),
    bar([["conversation", call.tokens]], call.budget ?? most),
    h("span", tokensOf(call)),
    h("span.muted", `${call.sent} sent`, call.omitted > 0 && ` · ${number(call.omitted)} left out`),
    h("span.muted.end", call.seconds != null && duration(call.seconds)),
    h("span.muted.end", when(call.at)),
  );
}

export async function callsPage({ address, after }, signal) {
  const [top, list] = [h("div"), h(".card")];
  const drawTop = region(top, (detail) => heading(detail, "calls"));
  const draw = region(list, (calls) => [
    h(
      ".row.call.head",
      ["Model", "Context", "", "Items"].map((name) => h("span", name)),
      h("span.end", "Took"),
      h("span.end", "Sent"),
    ),
    calls.map((call) => row(address, call, Math.max(...calls.map((each) => each.tokens)))),
    !calls.length &&
      empty("No model calls", "This address has made none itself. A child's calls are under the child."),
    calls.length === PAGE &&
      h("a.more", { href: link("calls", { address, after: calls.at(-1).position }) }, "Older calls"),
  ]);
  let head;
  await live(signal, async () => {
    const detail = await get("detail", address);
    drawTop(detail);
    if (detail.head !== head)
      draw(await get("manifests", address, { after, limit: PAGE, newest_first: true }));
    head = detail.head;
  });
  return h("section", top, list);
}

function item(part, title, tokens, text, fresh) {
  return h(
    "details.item",
    { "data-part": part, open: fresh && "" },
    h(
      "summary",
      h("b", title),
      fresh && pill("running", "new"),
      h("span.clip", text.slice(0, 200)),
      h("span.muted.end", number(tokens)),
    ),
    h(".text", text),
  );
}

function contextItem(each, fresh) {
  return item(each.shelf, `${each.category} ${each.position}`, each.tokens, each.text, fresh);
}

function budget({ info, setup_tokens, sent, omitted }) {
  const shelves = Object.entries(Object.groupBy(sent, (each) => each.shelf));
  const parts = [["setup", setup_tokens], ...shelves.map(([shelf, items]) => [shelf, total(items)])];
  if (info.budget) parts.push(["free", Math.max(info.budget - info.tokens, 0)]);
  if (omitted.length) parts.push(["left out", total(omitted)]);
  const name = (part) => ({ setup: "instructions and tools" })[part] ?? part;
  const figure = (part, tokens) =>
    number(tokens) + (part === "left out" && omitted.length < info.omitted ? "+" : "");
  return [
    bar(parts),
    h(
      "ul.legend",
      parts.map(([part, tokens]) => h("li", { "data-part": part }, name(part), h("b", figure(part, tokens)))),
    ),
  ];
}

function changes({ change }, address) {
  if (!change) return "This is the first call at this address.";
  const items = (spans) => spans.reduce((sum, [, start, stop]) => sum + stop - start, 0);
  const setup = change.setup.length ? `, and ${change.setup.join(", ")} changed` : "";
  const before = h("a", { href: link("call", { address, position: change.previous }) }, "the call before");
  return [
    "Since ",
    before,
    `: ${count(items(change.added), "item")} added, ${number(items(change.dropped))} dropped${setup}.`,
  ];
}

/** The body is fetched only when it is asked for, since it shows redacted arguments too. */
function exactRequest(address, position) {
  const body = h("pre.text");
  const ontoggle = async () => {
    const page = get("model_calls", address, { after: position - 1, limit: 1 });
    body.textContent = await page.then(
      ([call]) => JSON.stringify(parse(call.request), null, 2),
      (error) => error.message,
    );
  };
  return h("details.card.exact", { ontoggle }, h("summary", "The exact request"), body);
}

export async function callPage({ address, position }) {
  const call = await get("model_call", address, { position });
  const { info, setup, sent, omitted } = call;
  const tools = (setup.tools ?? []).map((tool) => `\n\n${tool.name}: ${tool.description}`).join("");
  const left =
    omitted.length < info.omitted
      ? `the newest ${omitted.length} of ${number(info.omitted)}`
      : count(info.omitted, "item");
  return h(
    "section",
    h(
      "p.crumbs",
      h("a", { href: link("actor", { address }) }, addressOf(address)),
      h("a", { href: link("calls", { address }) }, "Model calls"),
    ),
    h(
      "h1",
      h("span.clip", setup.model),
      call.exact ? pill("completed", "matches its digest") : pill("failed", "differs from what was sent"),
    ),
    h(
      ".card.padded",
      stats({
        Context: tokensOf(info),
        "Billed in": info.usage && number(info.usage.input_tokens),
        "Billed out": info.usage && number(info.usage.output_tokens),
        Took: info.seconds == null ? null : duration(info.seconds),
        Sent: when(info.at),
      }),
      budget(call),
      h("p.muted", changes(call, address)),
    ),
    h(
      ".halves",
      h(
        ".stack",
        h(
          ".card",
          h("h2", "Sent", h("span.muted", count(info.sent, "item"))),
          item("setup", "instructions", call.setup_tokens, ((setup.instructions ?? "") + tools).trim()),
          sent.map((each) => contextItem(each, each.new && !!call.change)),
        ),
        h(
          ".card",
          h("h2", "Reply"),
          h(
            ".text.padded",
            { class: info.failure && "bad" },
            call.reply || info.failure?.message || "None yet.",
          ),
        ),
      ),
      h(
        ".card.omitted",
        h("h2", "Left out", h("span.muted", left)),
        omitted.length
          ? omitted.map((each) => contextItem(each, false))
          : empty("Nothing", "The model saw all that this agent holds."),
      ),
    ),
    exactRequest(address, info.position),
  );
}
