// A graph as a small board for each layer, laid out to fill the space that it is given.

import { BLUE, board, centre, ORANGE, piecesOf, woodOf } from "./diagram.js";
import { range, signed, sum, svg } from "./dom.js";
import {
  directWeight,
  first,
  flipped,
  graph,
  isOnSquare,
  labelOf,
  layers,
  mainHead,
  nodeOf,
  sameFeature,
  titleOf,
} from "./graph_data.js";
import { colourOf, pickable } from "./graph_frame.js";

/** @import { Layer } from "./graph_data.js" */
/** @typedef {{x: number, y: number, size: number, width: number, height: number}} Cell The room for one layer. */

const [GAP, LINE, LEAST_ROWS, LARGEST_BOARD, N_EDGES] = [18, 16, 4, 340, 8];
const LARGEST_WEIGHT = Math.max(...graph.nodes.map((node) => Math.abs(directWeight(node))), 1e-9);
const [FONT_SIZE, FAINTEST_RING] = [11.5, 0.03];
const ruler = /** @type {CanvasRenderingContext2D} */ (
  document.createElement("canvas").getContext("2d")
);

/** As much of a label as fits beside its number. @param {string} label @param {string} number @param {number} width @param {number} weight */
function shortened(label, number, width, weight) {
  ruler.font = `${weight} ${FONT_SIZE}px system-ui, sans-serif`;
  const cuts = range(label.length).map((n) => (n ? `${label.slice(0, -n)}…` : label));
  return cuts.find((cut) => ruler.measureText(`${cut}  ${number}`).width <= width) ?? "…";
}

/** The grid with the largest boards that fit. @param {number} width @param {number} height @returns {Cell[]} */
function cells(width, height) {
  const [best] = range(layers.length)
    .map((i) => {
      const [columns, rows] = [i + 1, Math.ceil(layers.length / (i + 1))];
      const tallest = height / rows - (LEAST_ROWS + 2) * LINE;
      return { columns, rows, size: Math.min(width / columns - GAP, tallest, LARGEST_BOARD) };
    })
    .sort((a, b) => b.size - a.size || a.rows - b.rows);
  return layers.map((_, i) => ({
    x: GAP / 2 + ((i % best.columns) * width) / best.columns,
    y: (Math.floor(i / best.columns) * height) / best.rows,
    size: Math.max(best.size, 40),
    width: Math.min(width / best.columns - GAP, LARGEST_BOARD),
    height: height / best.rows,
  }));
}

/** Where a square's centre is in the picture. @param {Cell} cell @param {string} square */
function spot({ x, y, size }, square) {
  const [left, top] = centre(square, flipped);
  return [x + ((left + 22) * size) / 382, y + LINE + 6 + (top * size) / 382];
}

/** A ring on each square that has nodes. @param {Layer} layer @param {Cell} cell @param {string} open @param {(id: string) => void} pick */
function rings(layer, cell, open, pick) {
  const places = [...new Set(layer.nodes.filter(isOnSquare).map((node) => node.place))];
  const groups = places.map((place) => layer.nodes.filter((node) => node.place === place));
  const influences = groups.map((group) => sum(group.map((node) => node.influence)));
  const lit = nodeOf(open) ? sameFeature(nodeOf(open)) : [];
  return groups.map((group, i) => {
    const [cx, cy] = spot(cell, places[i]);
    const share = Math.sqrt(influences[i] / Math.max(...influences));
    const isLit = group.some((node) => lit.includes(node));
    // A ring on every square would hide the few that matter.
    if (share ** 2 < FAINTEST_RING && !isLit) return null;
    const direct = sum(group.map(directWeight));
    const paint = {
      fill: colourOf(direct),
      "fill-opacity": 0.55 * Math.min(1, Math.sqrt(Math.abs(direct) / LARGEST_WEIGHT)),
      stroke: isLit ? "black" : "#444",
      "stroke-width": isLit ? 3.5 : 1.2,
    };
    const r = (cell.size / 17) * (0.35 + 0.75 * share);
    return svg(
      "circle",
      {
        cx,
        cy,
        r,
        class: isLit ? "lit" : null,
        "data-place": places[i],
        ...paint,
        ...pickable(group[0].id, pick),
      },
      svg("title", {}, group.map(titleOf).join("\n")),
    );
  });
}

/** A layer's board, and its rows of text. @param {Layer} layer @param {Cell} cell @param {string} open @param {(id: string) => void} pick */
function layerCard(layer, cell, open, pick) {
  const { x, y, size, width, height } = cell;
  const hasBoard = layer.nodes.some(isOnSquare);
  const top = y + LINE + 6 + (hasBoard ? size : 0);
  const room = Math.max(1, Math.floor((y + height - top - 6) / LINE));
  const listed = layer.nodes.slice(0, layer.nodes.length > room ? room - 1 : room);
  /** @param {string} id @param {string} label @param {string} number @param {number} baseline */
  const row = (id, label, number, baseline, weight = id === open ? 700 : 400) => {
    const look = {
      class: id === open ? "node open" : "node",
      "font-size": FONT_SIZE,
      "font-weight": weight,
    };
    return svg(
      "g",
      { "data-id": id, role: "button", tabindex: 0, ...look, ...pickable(id, pick) },
      svg("title", {}, label),
      svg("rect", {
        x,
        y: baseline - 12,
        width,
        height: LINE,
        fill: id === open ? "#dbeaf5" : "white",
        "fill-opacity": 0.9,
      }),
      svg("text", { x: x + 2, y: baseline }, shortened(label, number, width, weight)),
      svg(
        "text",
        {
          x: x + width,
          y: baseline,
          "text-anchor": "end",
          fill: number[0] === "+" ? ORANGE : BLUE,
        },
        number,
      ),
    );
  };
  const pieces = piecesOf(first.fen);
  const drawn = board(size, flipped, (index) => ({ piece: pieces[index], fill: woodOf(index) }));
  const nMore = layer.nodes.length - listed.length;
  const squares = svg(
    "g",
    { class: "layer" },
    hasBoard && svg("g", { transform: `translate(${x} ${y + LINE + 6})`, opacity: 0.6 }, drawn),
    rings(layer, cell, open, pick),
  );
  const rows = svg(
    "g",
    { class: "rows" },
    row(layer.id, layer.title, signed(sum(layer.nodes.map(directWeight))), y + LINE, 700),
    listed.map((node, i) =>
      row(
        node.id,
        labelOf(node),
        directWeight(node) ? signed(directWeight(node)) : "",
        top + LINE * (i + 1) - 3,
      ),
    ),
    nMore > 0 && row(layer.id, `and ${nMore} more`, "", top + LINE * (listed.length + 1) - 3, 400),
  );
  return { squares, rows };
}

/** The strongest edges between the boards: of the open node, or of all. @param {Cell[]} grid @param {string} open */
function edges(grid, open) {
  const isOfAll = open === "logit" || !nodeOf(open);
  const shown = graph.edges
    .filter(({ source, target }) => [source, target].map(nodeOf).every(isOnSquare))
    .filter(({ source, target }) => isOfAll || source === open || target === open)
    .sort((a, b) => b.influence - a.influence)
    .slice(0, N_EDGES);
  return shown.map((edge) => {
    const [[x0, y0], [x1, y1]] = [edge.source, edge.target]
      .map(nodeOf)
      .map((node) =>
        spot(grid[layers.findIndex((layer) => layer.nodes.includes(node))], node.place),
      );
    const bend = Math.hypot(x1 - x0, y1 - y0) / 8;
    return svg("path", {
      class: "edge",
      d: `M${x0} ${y0} Q${(x0 + x1) / 2} ${(y0 + y1) / 2 - bend} ${x1} ${y1}`,
      fill: "none",
      stroke: colourOf(edge.weight),
      "stroke-width": 1 + (3 * edge.influence) / shown[0].influence,
      "stroke-dasharray": mainHead(edge) ? "7 3" : null,
      opacity: 0.7,
      "pointer-events": "none",
    });
  });
}

/** @param {number} width @param {number} height @param {string} open @param {(id: string) => void} pick */
export function picture(width, height, open, pick) {
  const grid = cells(width, height);
  const cards = layers.map((layer, i) => layerCard(layer, grid[i], open, pick));
  return svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}` },
    cards.map(({ squares }) => squares),
    edges(grid, open),
    // Last, so that the edges pass behind the text.
    cards.map(({ rows }) => rows),
  );
}
