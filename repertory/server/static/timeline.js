// One execution as steps: its facts folded so that a call is one step, with its children inside it.

import { get, parseOrText, refresh } from "./api.js";
import { tokensOf } from "./calls.js";
import { address as addressOf, asText, bar, data, duration, h, link, pill, svg, words } from "./dom.js";
import { answers, needs } from "./inbox.js";

const [FACTS, OPEN_CHILDREN] = [500, 3];
const ICONS = {
  input: "M8 7.5a2.7 2.7 0 1 0 0-5.4a2.7 2.7 0 0 0 0 5.4M2.8 14c.4-5.3 10-5.3 10.4 0",
  model: "M8 1.5Q8.8 7.2 14.5 8Q8.8 8.8 8 14.5Q7.2 8.8 1.5 8Q7.2 7.2 8 1.5",
  call: "M5.5 4l-4 4l4 4M10.5 4l4 4l-4 4",
  child: "M4 2v5a3 3 0 0 0 3 3h6M10 7l3 3l-3 3",
  state: "M2.5 8h11M9.5 4l4 4l-4 4",
  completed: "M3 8.5l3.5 3.5l6.5-7.5",
  stopped: "M4 4l8 8M12 4l-8 8",
  note: "M8 7.5v5M8 3.8v.1",
};

const textOf = (message) =>
  message.parts
    .filter((part) => part.type === "text")
    .map((part) => part.text)
    .join("");
const partOf = (part) => part.text ?? `[${part.name || part.media_type}]`;

/** What each fact does: `add` begins a step, `change` alters one, and `end` also times it. */
const FOLD = {
  accepted({ submit }, { add }) {
    const edits = submit.edits
      ?.map((edit) => `${edit.clear ? "Clear" : "Add to"} the ${edit.shelf}`)
      .join("\n");
    add({
      icon: "input",
      title: "Message",
      body: submit.parts?.map(partOf).join("\n") ?? submit.input ?? edits,
    });
  },
  manifest: ({ call_id, tokens, budget, summary_until }, { add }, position) =>
    add({
      id: call_id,
      icon: "model",
      title: summary_until ? "Summary" : "Model",
      status: "running",
      context: { position, tokens, budget },
    }),
  model_failed: ({ call_id, failure, retry_at }, { end }) =>
    end(call_id, { status: retry_at ? "retrying" : "failed", error: failure.message }),
  summarised: ({ item }, { end, steps }) =>
    end(steps.findLast((each) => each.context)?.id, { status: "done", body: textOf(item.messages[0]) }),
  replied({ call_id, message }, { add, end }) {
    end(call_id, { status: "done", body: textOf(message), error: null });
    for (const call of message.parts)
      if (call.type === "call")
        add({ id: call.id, icon: "call", name: call.name, body: parseOrText(call.arguments) });
  },
  call_gated: ({ pending }, { change }) => change(pending.call_id, { status: "suspended", pending }),
  call_unknown: ({ pending }, { change }) =>
    change(pending.call_id, { status: "resolution_required", pending }),
  decided({ decision: { call_id, verdict, by, reason, value }, request }, { change }) {
    if (request) return;
    const status = { rejected: "failed", failed: "failed", succeeded: "completed" }[verdict];
    const outcome = verdict === "approved" ? value && { body: value } : { result: value, error: reason };
    change(call_id, { status, pending: null, note: words(verdict) + (by ? ` by ${by}` : ""), ...outcome });
  },
  call_started: ({ call_id, attempt }, { change, at }) =>
    change(call_id, { status: "running", at, pending: null, ...(attempt && { note: `attempt ${attempt}` }) }),
  call_ended({ call_id, value, error, failure }, { end }) {
    error = failure?.message ?? error;
    end(call_id, { status: error == null ? "completed" : "failed", result: value, error, pending: null });
  },
  child_asked({ request, address, execution_id }, { add, change, steps, at }) {
    const last = steps.at(-1);
    const within =
      steps.find((each) => each.id === request) ??
      (last.icon === "state" || last.children ? last : add({ icon: "child", title: "Delegated" }));
    (within.children ??= []).push({ request, address, execution_id, status: "running" });
    if (within.id === request) change(request, { at, body: null });
  },
  child_stood: ({ request, standing }, { child }) => child(request, standing),
  child_ended: ({ request, outcome }, { child, end }) => child(request, outcome.standing, end),
  workflow_entered({ state, visit, trigger }, { add, steps, at }) {
    for (const each of steps)
      if (each.status === "waiting") Object.assign(each, { status: "completed", took: at - each.at });
    if (state !== "END") add({ id: visit, icon: "state", name: state, note: trigger });
  },
  workflow_waited: (_, { steps }) => (steps.findLast((each) => each.icon === "state").status = "waiting"),
  workflow_leaving: ({ calls = {} }, { add }) =>
    Object.entries(calls).forEach(([id, name]) => add({ id, icon: "call", name })),
  workflow_joined: ({ change }, { steps }) =>
    (steps.findLast((each) => each.icon === "state").result =
      change && Object.assign({}, ...Object.values(change))),
  workflow_signalled: ({ signal }, { add }) =>
    add({ icon: "input", title: "Signal", name: signal.event, body: signal.payload }),
  workflow_backed_off: ({ cause }, { add }) =>
    add({ icon: "note", title: "Will try again", status: "retrying", error: cause }),
  workflow_stumbled: ({ failure }, { add }) =>
    add({ icon: "stopped", title: "The state failed", status: "failed", error: failure.message }),
  handed_over: ({ target, responsibility }, { add }) =>
    add({ icon: "state", title: "Handed to", name: target, body: responsibility }),
  corrected: ({ message }, { add }) => add({ icon: "note", title: "Asked again", body: textOf(message) }),
  ended({ outcome: { standing, output, failure } }, { add, steps }) {
    for (const each of steps)
      if (["running", "waiting"].includes(each.status) || each.pending)
        Object.assign(each, { status: "cancelled", pending: null });
    const title = standing.status[0].toUpperCase() + standing.status.slice(1);
    const body = output === steps.at(-1).body || steps.at(-1).children ? null : output;
    add({
      icon: failure ? "stopped" : "completed",
      title,
      status: standing.status,
      note: failure?.code ?? standing.reason,
      body,
      error: failure?.message,
    });
  },
};
const SILENT = new Set(
  (
    "queued started stood input_entered results_entered call_allowed shelved cleared activated edit_owed " +
    "workflow_opened workflow_charted workflow_acted workflow_asked"
  ).split(" "),
);

function fold(entries) {
  const steps = [];
  for (const { fact, at, position } of entries) {
    const add = (step) => (steps.push({ at, ...step }), steps.at(-1));
    const find = (id) => steps.findLast((step) => step.id === id) ?? {};
    const change = (id, fields) => Object.assign(find(id), fields);
    const end = (id, fields) => change(id, { took: at - find(id).at, ...fields });
    const child = (request, { status = "running" }, finish = change) => {
      const asked = steps.flatMap((step) => step.children ?? []).findLast((each) => each.request === request);
      if (asked) asked.status = status;
      finish(request, { status });
    };
    const { type, ...fields } = fact;
    if (FOLD[type]) FOLD[type](fact, { steps, at, add, change, end, child }, position);
    else if (!SILENT.has(type)) add({ icon: "note", title: words(type), body: fields });
  }
  return steps;
}

export class Timeline {
  root; // the address at which calls are answered
  open = new Map(); // by execution: whether a child is unfolded
  limits = new Map();
  streamed = new Map(); // by model call: the text so far

  /** The steps of an execution, with those of the children that are unfolded. */
  async load(address, execution_id) {
    const limit = this.limits.get(execution_id) ?? FACTS;
    const entries = await get("timeline", address, { execution_id, limit });
    const steps = fold(entries);
    const children = steps.flatMap((step) => step.children ?? []);
    const more = entries.length === limit;
    if (more) for (const child of children) child.status = null; // a later fact may have changed it
    const unfolded = children.filter(
      (child, index) => this.open.get(child.execution_id) ?? index < OPEN_CHILDREN,
    );
    const notYet = (error) =>
      error.code === "not_found" || error.code === "forbidden" ? null : Promise.reject(error);
    await Promise.all(
      unfolded.map(
        async (child) => (child.run = await this.load(child.address, child.execution_id).catch(notYet)),
      ),
    );
    const path = entries.filter(({ fact }) => fact.type === "workflow_entered").map(({ fact }) => fact);
    return { address, execution_id, steps, path, more };
  }

  onText({ model_call, attempt, text }) {
    if (this.streamed.get(model_call)?.attempt !== attempt)
      this.streamed.set(model_call, { attempt, element: h(".text") });
    const { element } = this.streamed.get(model_call);
    element.append(text);
    if (!element.isConnected)
      document.querySelector(`[data-streams="${CSS.escape(model_call)}"]`)?.replaceChildren(element);
  }

  draw({ address, execution_id, steps, more }) {
    const onclick = () => (
      this.limits.set(execution_id, 2 * (this.limits.get(execution_id) ?? FACTS)),
      refresh()
    );
    return h(
      "ol.steps",
      steps.map((step) => this.step(address, step)),
      more && h("button.more", { onclick }, "Show more"),
    );
  }

  step(
    address,
    { id, icon, title, name, status, note, took, context, pending, body, result, error, children },
  ) {
    const details =
      context &&
      h("a.muted", { href: link("call", { address, position: context.position }) }, tokensOf(context));
    return h(
      "li.step",
      { "data-status": status, "data-icon": icon },
      svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[icon] })),
      h(
        "header",
        title && h("b", title),
        name && h("code.name", name),
        context?.budget && bar([["conversation", context.tokens]], context.budget),
        details,
        pending && needs(pending),
        note && h("span.muted", note),
        took >= 0 && h("span.muted.end", duration(took)),
      ),
      context && status === "running"
        ? h("div", { "data-streams": id }, this.streamed.get(id)?.element)
        : data(body),
      children?.map((child) => this.child(child)),
      result != null && h(".returned", data(result) ?? asText(result)),
      error && h(".text.bad", error),
      pending?.reason && h("p.muted", pending.reason),
      pending && answers(this.root, pending),
    );
  }

  child({ address, execution_id, status, run }) {
    const onclick = (event) => {
      if (event.target.closest("a")) return;
      event.preventDefault();
      this.open.set(execution_id, !run);
      refresh();
    };
    const own = h("a.muted.end", { href: link("actor", { address, execution: execution_id }) }, "Open");
    return h(
      "details.child",
      { open: run && "" },
      h("summary", { onclick }, addressOf(address), status && pill(status), own),
      run && this.draw(run),
    );
  }
}
