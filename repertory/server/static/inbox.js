// Calls that wait for a person.

import { act, get, live, parseOrText, server } from "./api.js";
import { address, data, empty, h, link, pill, region, toast, when, words } from "./dom.js";

const PAGE = 50;
const controls = new Map(); // kept across redraws, with what has been typed into them

/** The buttons that answer `call`, at the host's address `root`. */
export function answers(root, call) {
  if (server.readOnly) return null;
  const key = `${root} ${call.call_id} ${call.needs} ${call.round}`;
  if (!controls.has(key)) controls.set(key, makeAnswers(root, call));
  return controls.get(key);
}

function makeAnswers(root, call) {
  const approval = call.needs === "approval";
  const placeholder = approval ? "Reason, if you reject" : "Its result or error, as text or JSON";
  const note = h("input", { placeholder, "aria-label": placeholder });
  const button = (selector, label, operation, body) => {
    const onclick = async () => {
      group.disabled = true;
      const result = await act(operation, root, { call_id: call.call_id, by: "inspector", ...body() });
      if (result) toast(`${root}: ${words(result.status)}`);
      else group.disabled = false;
    };
    return h(selector, { onclick }, label);
  };
  const resolve = (selector, label, outcome) =>
    button(selector, label, "resolve", () => ({
      outcome,
      round: call.round ?? 1,
      result: note.value ? parseOrText(note.value) : null,
    }));
  const buttons = approval
    ? [
        button("button", "Reject", "reject", () => ({ reason: note.value })),
        button("button.primary", "Approve", "approve", () => ({})),
      ]
    : [
        resolve("button", "It succeeded", "succeeded"),
        resolve("button", "It failed", "failed"),
        resolve("button", "It never ran: run it", "not_performed"),
      ];
  const group = h("fieldset.answers", note, buttons);
  return group;
}

export const needs = (call) =>
  call.needs === "approval"
    ? pill("suspended", "needs approval")
    : pill("resolution_required", "outcome unknown");

function card({ address: root, execution_id: execution, since, call }) {
  return h(
    "article.card.waiting",
    h(
      "header",
      h("code.name", call.tool),
      needs(call),
      h("a.end", { href: link("actor", { address: root, execution }) }, address(root)),
      call.address !== root && h("span.muted", "through ", address(call.address)),
      h("span.muted", when(since)),
    ),
    call.reason && h("p.muted", call.reason),
    data(call.arguments),
    call.expires && h("p.muted", "Expires ", when(call.expires)),
    answers(root, call),
  );
}

export async function inboxPage({ after }, signal) {
  const list = h(".stack");
  const draw = region(list, (waiting) => [
    waiting.map(card),
    !waiting.length &&
      h(".card", empty("Nothing waits for you", "Approvals and unknown outcomes appear here.")),
    new Set(waiting.map((each) => each.address)).size === PAGE &&
      h("a.more", { href: link("inbox", { after: waiting.at(-1).address }) }, "Next page"),
  ]);
  await live(signal, async () => draw(await get("pending", null, { after, limit: PAGE })));
  return h("section.narrow", h("h1", "Inbox"), list);
}
