// A circuit as a row for each sublayer, with the input at the bottom and the output at the top.

import { signed, svg } from "./dom.js";
import { colourOf, pickable } from "./graph_frame.js";

/**
 * @typedef {{id: string, kind: string, layer: number, head: number | null, weight: number}} Part
 * @typedef {{source: string, target: string, into: string, place: string}} Ends
 * @typedef {Ends & {weight: number, influence: number, low: number | null, high: number | null}} Wire
 * @typedef {{x: number, y: number, width: number, height: number, row: number}} Box
 */

const [MARGIN, WIDEST, TALLEST, N_NAMED] = [24, 92, 24, 8];
const SMALL_TEXT = { stroke: "white", "stroke-width": 3, "paint-order": "stroke", "font-size": 11 };
/** @type {Record<string, number>} Where an edge enters a head, as a share of its width. */
const PORTS = { q: -0.3, k: 0, v: 0.3 };
/** @type {Record<string, string>} */
const NAMES = { input: "Input", rating: "Ratings", logit: "Output", mlp: "MLP" };

/** Such as "Head 1.3" or "MLP 2". @param {Part} node */
export function labelOf({ id, kind, layer, head }) {
  const name = NAMES[kind] ?? kind[0].toUpperCase() + kind.slice(1);
  return id === kind ? name : `${name} ${layer}${head === null ? "" : `.${head}`}`;
}

/**
 * Heads spread out on the left, between the input and the output. MLPs form a spine on the right,
 * so that the edges between them can arch out past it.
 * @param {Part[]} nodes In the order in which they fire.
 * @param {number} width @param {number} height @returns {Map<string, Box>}
 */
function laidOut(nodes, width, height) {
  const rowOf = (/** @type {Part} */ { layer, kind }) => (layer < 0 ? "" : `${layer} ${kind}`);
  const rows = [...new Set(nodes.map(rowOf))].map((key) => nodes.filter((n) => rowOf(n) === key));
  const step = (height - 2 * MARGIN) / Math.max(rows.length - 1, 1);
  const hasHeads = nodes.some(({ kind }) => kind === "head");
  const spine = width * (hasHeads ? 0.74 : 0.4);
  /** @type {Map<string, Box>} */
  const boxes = new Map();
  for (const [row, own] of rows.entries()) {
    const [{ kind, layer }] = own;
    const isOnSpine = kind === "mlp" || (!hasHeads && own.length === 1);
    const slot = (spine - WIDEST / 2 - MARGIN) / own.length;
    const size = { width: Math.min(WIDEST, slot - 4), height: Math.min(TALLEST, 0.7 * step) };
    // Rows of as many nodes would otherwise line up, and hide one another's edges.
    const shift = { head: ((layer % 3) - 1) * 0.3, geometry: -0.5 }[kind] ?? 0.15;
    for (const [i, { id }] of own.entries()) {
      const x = isOnSpine ? spine : MARGIN + (i + 0.5) * slot + shift * (slot - size.width);
      boxes.set(id, { x, y: height - MARGIN - row * step, ...size, row });
    }
  }
  return boxes;
}

/**
 * An edge's curve, and the point in the middle of it.
 * @param {Wire} edge @param {Box} from @param {Box} to
 * @param {number} nTwins How many larger edges join the same ends, on other places.
 * @param {number} reach How far an arch swings out for each row that it spans.
 */
function curve(edge, from, to, nTwins, reach) {
  const [x0, y0] = [from.x, from.y - from.height / 2];
  const [x1, y1] = [to.x + (PORTS[edge.into] ?? 0) * to.width, to.y + to.height / 2];
  const span = to.row - from.row;
  const isHidden = Math.abs(to.x - from.x) < to.width / 2 && span > 1;
  const swing = (isHidden ? to.width / 2 + reach * span : 0) + (-1) ** nTwins * 22 * nTwins;
  const rise = (y0 - y1) * (isHidden ? 0.15 : 0.45);
  return {
    d: `M${x0} ${y0} C${x0 + swing} ${y0 - rise} ${x1 + swing} ${y1 + rise} ${x1} ${y1}`,
    middle: { x: (x0 + x1) / 2 + 0.75 * swing, y: (y0 + y1) / 2 + 4 },
  };
}

/** @param {Part} node @param {Box} box @param {Wire[]} into @param {boolean} isOpen @param {(id: string) => void} pick */
function nodeShape(node, { x, y, width, height }, into, isOpen, pick) {
  const label = labelOf(node);
  const ports = Object.keys(PORTS).filter((port) => into.some((edge) => edge.into === port));
  const look = { class: isOpen ? "node open" : "node", "text-anchor": "middle" };
  return svg(
    "g",
    { "data-id": node.id, role: "button", tabindex: 0, ...look, ...pickable(node.id, pick) },
    svg("title", {}, label),
    svg("rect", {
      ...{ x: x - width / 2, y: y - height / 2, width, height },
      rx: node.head === null ? 3 : height / 2,
      fill: isOpen ? "#dbeaf5" : node.head === null ? "#f2f4f6" : "white",
      stroke: "#444",
      "stroke-width": isOpen ? 2.5 : 1,
    }),
    svg(
      "text",
      { x, y, dy: "0.35em", "font-size": Math.min(13, 0.8 * height) },
      width < 70 && node.head !== null ? `${node.layer}.${node.head}` : label,
    ),
    ports.map((port) =>
      svg("text", { x: x + PORTS[port] * width, y: y + height / 2 + 10, ...SMALL_TEXT }, port),
    ),
  );
}

/**
 * @param {Part[]} nodes @param {Wire[]} edges The largest first.
 * @param {number} width @param {number} height @param {string} open @param {(id: string) => void} pick
 */
export function wiring(nodes, edges, width, height, open, pick) {
  const ids = new Set([...edges.flatMap((edge) => [edge.source, edge.target]), "logit", open]);
  const shown = nodes.filter(({ id }) => ids.has(id));
  const boxes = laidOut(shown, width, height);
  const boxOf = (/** @type {string} */ id) => /** @type {Box} */ (boxes.get(id));
  const reach = (0.24 * width) / Math.max(boxOf("logit").row, 1);
  const lines = edges.map((edge, i) => {
    const { source, target, into, place, weight } = edge;
    const isTwin = (/** @type {Wire} */ other) =>
      other.source === source && other.target === target && other.into === into;
    const nTwins = edges.slice(0, i).filter(isTwin).length;
    const { d, middle } = curve(edge, boxOf(source), boxOf(target), nTwins, reach);
    const isLit = !open || open === source || open === target;
    const paint = {
      fill: "none",
      stroke: colourOf(weight),
      "stroke-width": 0.4 + 7 * (edge.influence / edges[0].influence) ** 0.75,
      opacity: isLit ? 0.7 : 0.08,
    };
    const tip = svg("title", {}, `${source} → ${target} ${into} ${place} ${signed(weight)}`);
    return { place, middle, isLit, path: svg("path", { class: "edge", d, ...paint }, tip) };
  });
  /** @type {typeof lines} The largest edges with a place, whose names do not overlap. */
  const named = [];
  for (const line of lines.filter(({ place, isLit }) => place && isLit)) {
    const { x, y } = line.middle;
    const isFree = named.every(({ middle }) => Math.hypot((middle.x - x) / 5, middle.y - y) > 13);
    if (isFree && named.length < N_NAMED) named.push(line);
  }
  return svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}` },
    // The largest last, so that they lie on top.
    lines.map(({ path }) => path).reverse(),
    named.map(({ place, middle }) =>
      svg(
        "text",
        { ...middle, ...SMALL_TEXT, "text-anchor": "middle", "font-style": "italic" },
        place,
      ),
    ),
    shown.map((node) => {
      const into = edges.filter(({ target }) => target === node.id);
      return nodeShape(node, boxOf(node.id), into, node.id === open, pick);
    }),
  );
}
