// One actor: its executions, the timeline of one of them, and a workflow's graph.

import { act, follow, get, live, parseOrText, refresh, server } from "./api.js";
import {
  address as addressOf,
  asText,
  data,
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
import { drawGraph } from "./graph.js";
import { Timeline } from "./timeline.js";

const PAGE = 20;
const statusOf = (execution) => execution.outcome.standing.status ?? "running";

export function heading({ info: { address, status, kind }, root }, tab) {
  const tabs = Object.entries({ actor: "Executions", calls: "Model calls" });
  return [
    h(
      "p.crumbs",
      h("a", { href: "#actors" }, "Actors"),
      root && h("a", { href: link("actor", { address: root }) }, addressOf(root)),
    ),
    h("h1.title", addressOf(address), pill(status), h("span.muted", kind)),
    h(
      "nav.tabs",
      tabs.map(([page, name]) =>
        h("a", { href: link(page, { address }), class: page === tab && "here" }, name),
      ),
    ),
  ];
}

function executionList(address, executions, chosen) {
  const row = (each, id = each.outcome.execution_id) =>
    h(
      "a.run",
      { href: link("actor", { address, execution: id }), class: id === chosen && "here" },
      h("span.clip", each.input == null ? "A change of context" : asText(each.input).slice(0, 200)),
      pill(statusOf(each)),
      h("span.muted", when(each.accepted)),
    );
  const older = link("actor", { address, after: executions.at(-1)?.position });
  return [
    executions.map((each) => row(each)),
    executions.length === PAGE && h("a.more", { href: older }, "Older"),
  ];
}

function summary(execution, { info, root }) {
  const { execution_id, usage = {}, standing } = execution.outcome;
  const button = (label, operation, body) =>
    h("button", { onclick: () => act(operation, info.address, body) }, label);
  const actions = [
    info.held && button("Release", "release"),
    statusOf(execution) === "failed" && button("Retry", "retry", { execution_id }),
    !execution.ended && button("Cancel", "cancel", { execution_id }),
  ];
  const tokens = (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
  return h(
    ".summary.padded",
    { title: execution_id },
    stats({
      Status: pill(statusOf(execution)),
      Took: execution.ended && duration(execution.ended - execution.accepted),
      Tokens: number(tokens),
      "Model calls": number(usage.model_calls),
      "Tool calls": number(usage.tool_calls),
    }),
    !server.readOnly && !root && h(".answers.end", actions),
    standing.reason && h("p.muted.why", standing.reason),
  );
}

function workflow({ nodes, edges, version }, path, current, fields) {
  const visited = new Set(path.map((entered) => entered.state));
  const mark = (name) => (name === current ? "current" : visited.has(name) && "visited");
  const states = [
    ...nodes,
    ...(edges.some((edge) => edge.target === "END") ? [{ name: "END", kind: "end" }] : []),
  ];
  const taken = (edge) =>
    path.some((entered) => entered.source === edge.source && entered.state === edge.target);
  const graph = drawGraph(
    states.map((state) => ({ ...state, mark: mark(state.name) })),
    edges.map((edge) => ({ ...edge, taken: taken(edge) })),
  );
  return [
    h(".card", h("h2", "Graph", version && h("span.muted", `version ${version}`)), graph),
    fields && h(".card", h("h2", "Fields"), h(".padded", data(fields))),
  ];
}

function signalForm(address, wait) {
  const event = h("input", { placeholder: "Event", "aria-label": "Event", required: "" });
  const payload = h("input", { placeholder: "Payload, as text or JSON", "aria-label": "Payload" });
  const onsubmit = (submitted) => {
    submitted.preventDefault();
    act("signal", address, {
      event: event.value,
      payload: payload.value ? parseOrText(payload.value) : null,
      wait,
    });
  };
  return h("form.answers.padded.signal", { onsubmit }, event, payload, h("button.primary", "Signal"));
}

export async function actorPage({ address, execution: wanted, after }, signal) {
  const [top, list, head, steps, form, side] = [
    h("div"),
    h(".card"),
    h("div"),
    h("div"),
    h("div"),
    h(".stack.side"),
  ];
  const timeline = new Timeline();
  const draw = {
    top: region(top, (detail) => heading(detail, "actor")),
    list: region(list, (executions, chosen) => executionList(address, executions, chosen)),
    head: region(head, summary),
    steps: region(steps, (run) =>
      run ? timeline.draw(run) : empty("No executions", "This address has had no message."),
    ),
    form: region(form, (wait) => wait && signalForm(address, wait)),
    side: region(side, workflow),
  };

  await live(signal, async () => {
    const [detail, executions] = await Promise.all([
      get("detail", address),
      get("executions", address, { after, limit: PAGE, newest_first: true }),
    ]);
    const chosen = wanted ?? ((!after && detail.current) || executions[0]?.outcome)?.execution_id;
    timeline.root = detail.root || address;
    draw.top(detail);
    draw.list(executions, chosen);
    if (!chosen) return draw.steps(null);
    const [execution, run] = await Promise.all([
      get("execution", address, { execution_id: chosen }),
      timeline.load(address, chosen),
    ]);
    draw.head(execution, detail);
    draw.steps(run);
    draw.form(!server.readOnly && !detail.root && execution.outcome.standing.wait);
    if (!detail.state.graph) return;
    const opened = detail.current?.execution_id === chosen ? detail.state.opened : null;
    const current = statusOf(execution) === "completed" ? "END" : (opened ?? run.path.at(-1))?.state;
    draw.side(await get("graph", address), run.path, current, opened?.fields);
  });

  let soon; // a burst of events needs one look
  follow(timeline.root, signal, (event) => {
    if (event.type === "text_delta") timeline.onText(event);
    else soon ??= setTimeout(() => ((soon = null), refresh()), 200);
  });
  return h("section", top, h(".columns", list, h(".card", head, steps, form), side));
}
