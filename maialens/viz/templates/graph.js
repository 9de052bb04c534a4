// A graph's page: the picture, the sum above it, and beside it the node or the layer that is open.

import { diagram, exampleFigure } from "./diagram.js";
import { button, count, fill, find, html, percent, signed, sum } from "./dom.js";
import {
  directWeight,
  first,
  flipped,
  graph,
  isAveraged,
  isOnSquare,
  layers,
  mainHead,
  nodeOf,
  nodes,
  saeEdges,
  sameFeature,
  titleOf,
} from "./graph_data.js";
import { intervalOf, row, show, standInNote } from "./graph_frame.js";
import { picture } from "./graph_picture.js";

const N_LISTED = 6;
const total = nodeOf("logit").activation ?? 0;
let open = "logit";

/** @param {string} id */
function pick(id) {
  open = id;
  draw();
  find("aside").scrollTop = 0;
  find("#picture .open")?.focus();
}

/** @param {string} id */
const link = (id) => button(titleOf(nodeOf(id)), () => pick(id));

/** @param {GraphEdge} edge @param {"source" | "target"} end */
function edgeRow(edge, end) {
  const head = mainHead(edge);
  return row(
    link(edge[end]),
    edge.weight,
    [head && `by head ${head}`, intervalOf(edge)].filter(Boolean).join(", "),
  );
}

/** @param {GraphEdge[]} edges */
const largestFirst = (edges) => edges.toSorted((a, b) => Math.abs(b.weight) - Math.abs(a.weight));

/** Edges into a node, and what they leave of its value. @param {string} title @param {GraphEdge[]} edges @param {number} value */
function parts(title, edges, value) {
  const [sorted, weight] = [
    largestFirst(edges),
    (/** @type {GraphEdge[]} */ some) => sum(some.map((edge) => edge.weight)),
  ];
  const smaller = sorted.slice(N_LISTED);
  return (
    edges.length > 0 && [
      html("h3", {}, title),
      html(
        "table",
        { class: "sum" },
        sorted.slice(0, N_LISTED).map((edge) => edgeRow(edge, "source")),
        smaller.length > 0 && row(`${smaller.length} smaller parts`, weight(smaller)),
        row("The rest", value - weight(edges), "(biases, and all that is not shown)"),
        row("Total", value, "", "total"),
      ),
    ]
  );
}

/** @param {[square: string, fall: number][]} falls */
function restsOn(falls) {
  const rows = falls.map(([square, fall]) => row(`without ${square}`, -fall));
  return [
    html("h3", {}, "The pieces that it rests on here"),
    html(
      "div",
      { class: "beside" },
      diagram(
        first.fen,
        132,
        falls.map(([square]) => square),
        [],
        flipped,
      ),
      html("table", {}, rows),
    ),
  ];
}

/** @param {GraphNode} node */
function whereItFires(node) {
  const places = sameFeature(node)
    .map((one) => one.place)
    .filter(Boolean);
  const value =
    node.activation === null
      ? ""
      : `Its value is ${node.activation.toFixed(2)}${isAveraged ? " on average" : ""}. `;
  return (
    node.feature !== null && [
      html(
        "p",
        {},
        value,
        places.length
          ? `In this graph it fires on ${places.join(", ")}.`
          : "It has one value for the whole board.",
      ),
      node.rests_on?.[0] && restsOn(node.rests_on),
      node.examples.length > 0 && [
        html("h3", {}, "Where it fires most"),
        html(
          "div",
          { class: "examples" },
          node.examples.map((example) => exampleFigure(example, { size: 132 })),
        ),
      ],
    ]
  );
}

/** @param {GraphNode} node */
function nodePanel(node) {
  const into = graph.edges.filter((edge) => edge.target === node.id);
  if (node.kind === "logit") {
    const against = first.opponent_elo ? ` against ${first.opponent_elo}` : "";
    const caption = isAveraged
      ? `The first of the ${count(graph.about.n_positions)} positions.`
      : `The position, at a rating of ${first.elo}${against}.`;
    return [
      html(
        "figure",
        {},
        diagram(first.fen, 170, [], first.moves, flipped),
        html("figcaption", {}, caption),
      ),
      parts("The same number, by the SAE's features", saeEdges, total),
      parts("What adds up to it", into, total),
    ];
  }
  const onward = largestFirst(
    [...graph.edges, ...saeEdges].filter((edge) => edge.source === node.id),
  );
  const beside = nodes.filter(
    (other) =>
      other !== node &&
      isOnSquare(other) &&
      other.layer === node.layer &&
      other.place === node.place,
  );
  return [
    whereItFires(node),
    node.kind === "error" &&
      html("p", {}, "This is the part of the layer's MLP that its features miss."),
    node.kind !== "sae" &&
      html(
        "p",
        {},
        `${percent(node.influence, 1)} of the influence on the move passes through it.`,
      ),
    parts("What adds up to it", into, node.activation ?? 0),
    html("h3", {}, "What it adds to"),
    html(
      "table",
      {},
      onward.slice(0, N_LISTED).map((edge) => edgeRow(edge, "target")),
    ),
    beside.length > 0 && [html("h3", {}, `Also on ${node.place}`), nodeTable(beside)],
  ];
}

/** @param {GraphNode[]} some */
const nodeTable = (some) =>
  html(
    "table",
    {},
    some.map((node) => row(link(node.id), directWeight(node))),
  );

function draw() {
  const { clientWidth, clientHeight } = find("#picture");
  fill(find("#picture"), picture(clientWidth, clientHeight, open, pick));
  const layer = layers.find(({ id }) => id === open);
  fill(
    find("aside"),
    html("h2", {}, layer?.title ?? titleOf(nodeOf(open))),
    layer
      ? [
          html(
            "p",
            {},
            "All its nodes, the most influential first, with what each adds directly to the move.",
          ),
          nodeTable(layer.nodes),
        ]
      : nodePanel(nodeOf(open)),
  );
}

function equation() {
  const terms = layers
    .filter((layer) => layer.nodes[0].kind !== "sae")
    .map(({ id, title, nodes }) => ({ id, title, weight: sum(nodes.map(directWeight)) }));
  const number = (/** @type {number} */ x) => html("b", {}, signed(x));
  return [
    button([titleOf(nodeOf("logit")), " ", number(total)], () => pick("logit")),
    "=",
    terms.map(({ id, title, weight }) => [
      button([title, " ", number(weight)], () => pick(id)),
      "+",
    ]),
    html(
      "span",
      { title: "Biases, and the nodes and edges that were pruned" },
      "the rest ",
      number(total - sum(terms.map(({ weight }) => weight))),
    ),
  ];
}

function scores() {
  const { replacement, traced } = graph.scores;
  return [
    `${percent(traced)} of the influence was followed to its end`,
    replacement === null
      ? "."
      : `, and ${percent(replacement)} of that ends at the input rather than at an error.`,
    " Attention is frozen, so the graph does not say why a head looks where it does.",
    standInNote(graph.about),
  ];
}

fill(find("#sum"), equation());
fill(find("#scores"), scores());
show(draw);
