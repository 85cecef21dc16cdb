// A workflow's graph, in layers from the top. Every other layer holds the edges' labels.

import { svg } from "./dom.js";

const [HEIGHT, LAYER, GAP, CHARACTER, LOOP] = [34, 50, 16, 7.2, 26];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const labelWidth = (text) => text.length * 6.4 + 10;

/** Longest-path layers, leaving out the edges that close a cycle. */
function rank(nodes, edges) {
  const [entered, finished] = [new Set(), []];
  const visit = (node) => {
    if (entered.has(node)) return;
    entered.add(node);
    for (const edge of edges) if (edge.from === node) visit(edge.to);
    finished.unshift(node);
  };
  nodes.forEach(visit);
  for (const [index, node] of finished.entries()) {
    const above = edges.filter((edge) => edge.to === node && finished.indexOf(edge.from) < index);
    node.layer = Math.max(0, ...above.map((edge) => edge.from.layer + 2));
  }
}

/** Give an edge a point in each layer that it crosses, so that it goes round the nodes there. */
function thread(edge, points) {
  const down = edge.from.layer < edge.to.layer;
  const [top, bottom] = down ? [edge.from, edge.to] : [edge.to, edge.from];
  const route = [top];
  for (let layer = top.layer + 1; layer <= bottom.layer; layer++) {
    const label = layer === top.layer + 1 && edge.label;
    const point =
      layer === bottom.layer
        ? bottom
        : { layer, above: [], below: [], label, width: label ? labelWidth(label) : 8 };
    if (point !== bottom) points.push(point);
    point.above.push(route.at(-1));
    route.at(-1).below.push(point);
    route.push(point);
  }
  edge.route = down ? route : route.reverse();
}

/** Each point goes to the middle of those that it joins on some sides, as far as its neighbours allow. */
function sweep(rows, ...sides) {
  for (const row of rows) {
    for (const point of row) {
      const joined = sides.flatMap((side) => point[side]);
      point.wanted = joined.length ? mean(joined.map((each) => each.x)) : (point.x ?? 0);
    }
    let edge = -Infinity;
    for (const point of row.sort((a, b) => a.wanted - b.wanted)) {
      point.x = Math.max(point.wanted, edge + point.width / 2);
      edge = point.x + point.width / 2 + (point.loops ?? 0) + GAP;
    }
    const shift = mean(row.map((point) => point.x - point.wanted));
    for (const point of row) Object.assign(point, { x: point.x - shift, y: point.layer * LAYER });
  }
}

/** Edges share a node's top or bottom evenly, in the order of where they lead. */
function line(route) {
  const side = (node, next) => {
    const all = (next.y < node.y ? node.above : node.below).toSorted((a, b) => a.x - b.x);
    const lean = ((all.indexOf(next) + 0.5) / all.length - 0.5) * (node.width - 20);
    return { x: node.x + lean, y: node.y + (Math.sign(next.y - node.y) * HEIGHT) / 2 };
  };
  const stops = [side(route[0], route[1]), ...route.slice(1, -1), side(route.at(-1), route.at(-2))];
  const slope = (at) => (stops[at - 1] && stops[at + 1] ? (stops[at + 1].x - stops[at - 1].x) / 5 : 0);
  const curves = stops.slice(1).map((to, at) => {
    const [from, rise] = [stops[at], (to.y - stops[at].y) * 0.4];
    return `C${from.x + slope(at)},${from.y + rise} ${to.x - slope(at + 1)},${to.y - rise} ${to.x},${to.y}`;
  });
  return `M${stops[0].x},${stops[0].y}${curves.join("")}`;
}

function loop({ x, y, width }) {
  const right = x + width / 2;
  return `M${right},${y - 8}C${right + LOOP},${y - 22} ${right + LOOP},${y + 22} ${right},${y + 8}`;
}

const label = (text, x, y) => svg("text.label", { x, y }, text);
const arrow = (id) =>
  svg(
    "marker",
    {
      id,
      viewBox: "0 0 8 8",
      refX: 7,
      refY: 4,
      markerWidth: 8,
      markerHeight: 8,
      markerUnits: "userSpaceOnUse",
      orient: "auto",
    },
    svg("path", { d: "M0,.5L8,4L0,7.5z" }),
  );

/** `states` have a name, a kind and a mark; `transitions` a source, a target, a label and `taken`. */
export function drawGraph(states, transitions) {
  const nodes = new Map(
    states.map((state) => [
      state.name,
      { ...state, width: state.name.length * CHARACTER + 32, above: [], below: [] },
    ]),
  );
  const all = transitions.map((each) => ({
    ...each,
    from: nodes.get(each.source),
    to: nodes.get(each.target),
  }));
  const [edges, points] = [all.filter((edge) => edge.from !== edge.to), [...nodes.values()]];
  for (const { from, to, label: text } of all) {
    if (from !== to) continue;
    from.loopLabel = [from.loopLabel, text].filter(Boolean).join(", ");
    from.loops = LOOP + labelWidth(from.loopLabel);
  }
  rank(points, edges);
  for (const edge of edges) thread(edge, points);
  const rows = Object.values(Object.groupBy(points, (point) => point.layer));
  for (let round = 0; round < 3; round++) {
    sweep(rows, "above");
    sweep(rows.toReversed(), "below");
  }
  for (let round = 0; round < 4; round++) sweep(rows, "above", "below");
  const left = Math.min(...points.map((point) => point.x - point.width / 2)) - GAP;
  const width =
    Math.max(...points.map((point) => point.x + point.width / 2 + (point.loops ?? 0))) + GAP - left;
  const height = Math.max(...points.map((point) => point.y)) + 2 * HEIGHT;
  return svg(
    "svg.graph",
    {
      viewBox: `${left} ${-HEIGHT} ${width} ${height}`,
      width,
      height,
      role: "img",
      "aria-label": "The workflow's graph",
    },
    svg("defs", arrow("arrow"), arrow("arrow-taken")),
    all.map((edge) =>
      svg("path.edge", { class: edge.taken && "taken", d: edge.route ? line(edge.route) : loop(edge.from) }),
    ),
    points.map(({ label: text, x, y }) => text && label(text, x, y)),
    [...nodes.values()].map(({ name, kind, mark, x, y, width, loopLabel }) => [
      svg(
        "g.state",
        { class: mark, "data-kind": kind },
        svg("rect", { x: x - width / 2, y: y - HEIGHT / 2, width, height: HEIGHT }),
        svg("text", { x, y }, name),
      ),
      loopLabel && label(loopLabel, x + width / 2 + LOOP + labelWidth(loopLabel) / 2 - 4, y),
    ]),
  );
}
