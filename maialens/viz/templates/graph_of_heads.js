// The page of a circuit of heads and MLPs: its largest edges, and the node that is open.

import { diagram, piecesOf, SQUARES } from "./diagram.js";
import { button, count, fill, find, html, percent, sum } from "./dom.js";
import { intervalOf, row, show, standInNote } from "./graph_frame.js";
import { labelOf, wiring } from "./graph_wiring.js";

/** @import { Part, Wire } from "./graph_wiring.js" */
/**
 * @typedef {{fen: string, elo: number}} Position
 * @typedef {object} Circuit As `EdgeGraph.to_dict` gives it, with its largest edges first.
 * @property {Part[]} nodes
 * @property {Wire[]} edges
 * @property {number} n_edges How many edges the graph has, of which the page may hold fewer.
 * @property {{gap: number, attributed: number | null}} scores
 * @property {{model: {name: string}, first: {clean: Position, corrupt: Position} | null}} about
 */

/** @type {Circuit} */
const graph = JSON.parse(find("#graph").textContent);
const byId = new Map(graph.nodes.map((node) => [node.id, node]));
const nodeOf = (/** @type {string} */ id) => /** @type {Part} */ (byId.get(id));
const edges = graph.edges.filter((edge) => edge.weight);
// A metric such as a probability has small weights, which need more digits.
const digits = Math.max(2, Math.ceil(1 - Math.log10(Math.abs(edges[0].weight))));
const signed = (/** @type {number} */ x) => `${x < 0 ? "−" : "+"}${Math.abs(x).toFixed(digits)}`;
const N_LISTED = 12;
/** @type {Record<string, string>} */
const INPUTS = { q: "queries", k: "keys", v: "values", scores: "scores" };
let [open, nShown] = ["", Math.min(30, edges.length)];

/** Open a node, or close it if it is open. @param {string} id */
function pick(id) {
  open = id === open ? "" : id;
  draw();
  find("aside").scrollTop = 0;
  find("#picture .open")?.focus();
}

/** @param {string} id */
const link = (id) => button(labelOf(nodeOf(id)), () => pick(id));

/** @param {string} title @param {Wire[]} some @param {(edge: Wire) => Child} ends */
function listed(title, some, ends) {
  const rows = some.slice(0, N_LISTED).map((edge) => {
    const notes = [INPUTS[edge.into], edge.place, intervalOf(edge, signed)];
    return row(
      [ends(edge), html("br", {})],
      edge.weight,
      notes.filter(Boolean).join(", "),
      "part",
      signed,
    );
  });
  const smaller = some.slice(N_LISTED).map((edge) => edge.weight);
  const rest =
    smaller.length > 0 &&
    row(`${count(smaller.length)} smaller edges`, sum(smaller), "", "part", signed);
  return some.length > 0 && [html("h3", {}, title), html("table", {}, rows, rest)];
}

/** The first pair of boards, with the squares marked on which they differ. */
function firstPair() {
  const { first } = graph.about;
  if (!first) return null;
  const [clean, corrupt] = [first.clean, first.corrupt].map(({ fen }) => piecesOf(fen));
  const changed = SQUARES.filter((_, index) => clean[index] !== corrupt[index]);
  const figures = Object.entries(first).map(([run, { fen, elo }]) =>
    html("figure", {}, diagram(fen, 136, changed), html("figcaption", {}, `${run}, rated ${elo}`)),
  );
  return [html("h2", {}, "The first pair"), html("div", { class: "examples" }, figures)];
}

function panel() {
  if (!open) {
    const ends = (/** @type {Wire} */ edge) => [link(edge.source), " → ", link(edge.target)];
    return [firstPair(), listed("The largest edges", edges.slice(0, nShown), ends)];
  }
  const [into, from] = /** @type {const} */ (["target", "source"]).map((end) =>
    edges.filter((edge) => edge[end] === open),
  );
  return [
    html("h2", {}, labelOf(nodeOf(open))),
    html(
      "p",
      {},
      `All its ${open === "logit" ? "incoming" : "outgoing"} edges sum to `,
      `${signed(nodeOf(open).weight)}. `,
      button("Close", () => pick(open)),
    ),
    listed("What it reads", into, (edge) => link(edge.source)),
    listed("What reads it", from, (edge) => link(edge.target)),
  ];
}

function draw() {
  const { clientWidth, clientHeight } = find("#picture");
  const shown = edges.slice(0, nShown);
  fill(find("#picture"), wiring(graph.nodes, shown, clientWidth, clientHeight, open, pick));
  fill(find("aside"), panel());
  fill(
    find("#shown"),
    `The largest ${count(nShown)} of ${count(graph.n_edges)} edges, with `,
    `${percent(sum(shown.map((edge) => edge.influence)))} of the absolute weight`,
  );
}

// The slider is logarithmic, since the first few edges matter most.
const slider = html("input", {
  type: "range",
  "aria-label": "Number of edges",
  min: 0,
  max: Math.log(edges.length),
  step: "any",
  value: Math.log(nShown),
  oninput: (/** @type {Event} */ event) => {
    nShown = Math.round(Math.exp(/** @type {HTMLInputElement} */ (event.target).valueAsNumber));
    draw();
  },
});
const { gap, attributed } = graph.scores;
fill(
  find("#sum"),
  html("span", {}, "Clean less corrupt ", html("b", {}, signed(gap))),
  slider,
  html("span", { id: "shown" }),
);
fill(
  find("#scores"),
  attributed !== null && `The edges from the inputs sum to ${percent(attributed)} of the change. `,
  "Weights are estimates from gradients: test the circuit with graph.faithfulness().",
  standInNote(graph.about),
);
show(draw);
