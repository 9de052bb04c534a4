// The graph on the page, and the words for its parts.

import { isBlacksTurn, pieceName, piecesOf, SQUARES } from "./diagram.js";
import { find } from "./dom.js";

/** @type {Graph} */
export const graph = JSON.parse(find("#graph").textContent);
export const first = graph.about.first;
/** The boards are seen from the mover's side, unless the frame that holds the page names a side. */
export const flipped =
  { "from-white": false, "from-black": true }[window.name] ?? isBlacksTurn(first.fen);
export const isAveraged = graph.about.n_positions > 1;

// An SAE's features split the move's number in a second way, so they have edges of their own.
const ofSae = (graph.about.sae_features ?? []).map((feature) => ({
  ...feature,
  id: `sae/${feature.feature}`,
  kind: /** @type {const} */ ("sae"),
  layer: Number.POSITIVE_INFINITY,
  influence: Math.abs(feature.weight),
}));
/** @type {GraphEdge[]} */
export const saeEdges = ofSae.map(({ id, weight, influence }) => ({
  source: id,
  target: "logit",
  weight,
  influence,
  low: null,
  high: null,
  heads: {},
}));

/** @type {GraphNode[]} The most influential first. */
export const nodes = [...graph.nodes, ...ofSae].sort((a, b) => b.influence - a.influence);
const byId = new Map(nodes.map((node) => [node.id, node]));

/** @param {string} id */
export const nodeOf = (id) => /** @type {GraphNode} */ (byId.get(id));

/** @typedef {{id: string, title: string, nodes: GraphNode[]}} Layer */
/** @type {Layer[]} From the input on. */
export const layers = [
  ...new Set(nodes.filter(({ id }) => id !== "logit").map((node) => node.layer)),
]
  .sort((a, b) => a - b)
  .map((layer) => ({
    id: `layer ${layer}`,
    title:
      layer < 0 ? "Input" : Number.isFinite(layer) ? `Layer ${layer}` : "Or by the SAE's features",
    nodes: nodes.filter((node) => node.layer === layer),
  }));

/** @param {GraphNode} node */
export const isOnSquare = (node) => SQUARES.includes(node.place);

/** The weight of a node's own edge to the move. @param {GraphNode} node */
export const directWeight = ({ id }) =>
  [...graph.edges, ...saeEdges].find((edge) => edge.source === id && edge.target === "logit")
    ?.weight ?? 0;

/** A node's name within its layer. @param {GraphNode} node */
export function labelOf({ kind, place, feature, name }) {
  if (kind === "logit") return isAveraged ? "The move" : first.san.join(" over ");
  if (kind === "rating") return `${place}'s rating`;
  if (kind === "error") return `${place} error`;
  if (kind !== "input") return [place, `#${feature}`, name.replaceAll("_", " ")].join(" ").trim();
  const piece = piecesOf(first.fen)[SQUARES.indexOf(place)];
  return isAveraged ? place : `${place} ${piece ? pieceName(piece) : "empty square"}`;
}

/** @param {GraphNode} node */
export function titleOf(node) {
  if (node.kind === "sae") return `SAE: ${labelOf(node)}`;
  return ["feature", "error"].includes(node.kind)
    ? `Layer ${node.layer}: ${labelOf(node)}`
    : labelOf(node);
}

/** The nodes of the same feature, on any square. @param {GraphNode} node */
export const sameFeature = (node) =>
  nodes.filter(
    (other) =>
      other === node ||
      (node.feature !== null && other.layer === node.layer && other.feature === node.feature),
  );

/** The head that carries most of an edge, if heads carry more than the direct path. @param {GraphEdge} edge */
export function mainHead(edge) {
  const heads = Object.entries(edge.heads).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  const through = heads.reduce((total, [, weight]) => total + weight, 0);
  return Math.abs(through) > Math.abs(edge.weight - through) ? heads[0][0] : null;
}
