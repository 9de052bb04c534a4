// A feature's card, which the feature browser and the explorer share.

import { BLUE, board, exampleFigure, isBlacksTurn, ORANGE, SQUARES } from "./diagram.js";
import { breakable, copyButton, html, percent, signedPercent, svg } from "./dom.js";
import { evidence } from "./search.js";

/** @param {string} title @param {string} note @param {Child} content */
const section = (title, note, content) =>
  html("section", {}, html("h3", {}, title), html("p", {}, note), content);

/** @param {[string, number][]} rows @param {(value: number, name: string) => string} format */
function table(rows, format) {
  const cells = rows.map(([name, x]) => [
    html("td", {}, breakable(name)),
    html("td", {}, format(x, name)),
  ]);
  return html(
    "table",
    {},
    cells.map((row) => html("tr", {}, row)),
  );
}

/** @param {number[]} values @param {string} xLabel @param {string} yLabel @param {Child[]} ends */
function bars(values, xLabel, yLabel, [first, last]) {
  const [top, width] = [Math.max(...values, 1e-9), 220 / values.length];
  /** @param {number} x @param {number} y @param {string} anchor @param {Child} text */
  const label = (x, y, anchor, text, more = {}) =>
    svg("text", { x, y, "text-anchor": anchor, ...more }, text);
  const bar = (/** @type {number} */ value, /** @type {number} */ i) => {
    const height = Math.max(0, (120 * value) / top);
    const box = { x: 56 + i * width, y: 128 - height, width: width - 1, height, fill: BLUE };
    return svg("rect", box, svg("title", {}, value));
  };
  return svg(
    "svg",
    { width: 285, height: 165, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
    values.map(bar),
    svg("path", { d: "M55 8 V128 H276", stroke: "#666", fill: "none" }),
    label(51, 14, "end", Number(top.toPrecision(3))),
    label(51, 128, "end", 0),
    label(55, 142, "start", first),
    label(276, 142, "end", last),
    label(165, 158, "middle", xLabel),
    label(-68, 14, "middle", yLabel, { transform: "rotate(-90)" }),
  );
}

/** @param {FeatureSummary} feature */
function correlatedPieces({ squares }) {
  const strongest = Math.max(...squares.map(([, r]) => Math.abs(r)));
  const drawn = board(230, false, (index) => {
    const [piece, r] = squares[index];
    const share = Math.abs(r) / (strongest || 1);
    const paint = { fill: r > 0 ? ORANGE : BLUE, "fill-opacity": 0.85 * share, stroke: "#8884" };
    return { piece: share >= 0.3 && piece, tip: `${piece}: r = ${r}`, ...paint };
  });
  const note = `The piece that correlates most on each square, with the mover as White: orange with it, blue against, up to |r| = ${strongest}.`;
  return section("Squares and pieces", note, drawn);
}

/** The real square that a concept names from the mover's side. @param {string} concept @param {string} fen */
function squareOf(concept, fen) {
  const [, square] = concept.match(/_([a-h][1-8])(?:_|$)/) ?? [];
  const isTurned = isBlacksTurn(fen) !== /^capture_possible.*opponent$/.test(concept);
  return square && SQUARES[SQUARES.indexOf(square) ^ (isTurned ? 56 : 0)];
}

/**
 * @param {FeatureSummary} feature @param {Record<string, number>} counts
 * @param {(position: CardPosition) => Child} action The page's own button under each board.
 * @param {string} [concept] The concept whose square is marked. By default it is the best.
 */
export function featureCard(feature, counts, action, concept = feature.concepts[0]?.[0] ?? "") {
  if (!feature.density) return html("p", {}, "It is active in none of these positions.");
  const figures = [...feature.top, ...feature.across].map(([fen, elo, activation], i) => {
    const [square, opponentElo] = [feature.fired_on[i], feature.opponent_elos[i]];
    const options = { marked: square ?? squareOf(concept, fen), moves: [feature.top_moves[i]] };
    return exampleFigure(
      [fen, elo, activation, square],
      options,
      ` v ${opponentElo}`,
      html("br", {}),
      action({ fen, withHistory: feature.fens_with_history[i], elo, opponentElo }),
      " · ",
      copyButton("Copy FEN", fen, "Copied the FEN, which has no history"),
    );
  });
  const boards = (/** @type {Child} */ some) => html("div", { class: "boards" }, some);
  const parts = (/** @type {Child[]} */ ...some) => html("div", { class: "parts" }, some);
  const effect = (/** @type {number} */ x) => signedPercent(x, 1);
  const ofConcept = squareOf(concept, "- w") ? ` The marked square is that of ${concept}.` : "";
  const marked = feature.fired_on.length ? " The square that fired is marked." : ofConcept;
  return [
    html(
      "p",
      {},
      `Active in ${percent(feature.density, 1)} of the positions. Concepts and moves are named from the mover's side, as if the mover were White: with Black to move, h1 is the real board's h8.`,
    ),
    section(
      "Best concepts",
      "The AUC, where 0.5 is chance, and in brackets the number of examples that it rests on.",
      parts(table(feature.concepts, (auc, name) => evidence(auc, counts[name]))),
    ),
    section(
      "Top boards",
      `Activation, side to move and both ratings. These are the real boards, and the arrow is the model's top move.${marked}`,
      boards(figures.slice(0, feature.top.length)),
    ),
    parts(
      section(
        "Promotes",
        "Probability owed to it, on its top boards.",
        table(feature.promotes, effect),
      ),
      section("Suppresses", "Found by ablating it there.", table(feature.suppresses, effect)),
    ),
    parts(
      section(
        "Activations",
        "Where it is active.",
        bars(feature.histogram, "activation", "positions", [0, feature.top[0][2].toPrecision(3)]),
      ),
      // A network that takes no rating has one mean.
      feature.by_level.length > 1 &&
        section(
          "Mean by level",
          "The same boards at each rating.",
          bars(feature.by_level, "rating", "mean activation", ["below 1100", "2000 and up"]),
        ),
      correlatedPieces(feature),
    ),
    section("Across its range", "From strong to weak.", boards(figures.slice(feature.top.length))),
  ];
}
