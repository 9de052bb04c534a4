// The Square tab.

import { corner, ORANGE, SIDE, SQUARES } from "../../viz/templates/diagram.js";
import { button, html, percent, svg } from "../../viz/templates/dom.js";
import { isEdited, wantSquare } from "./asking.js";
import { effectsTable, headRows, hint, whenAnswered } from "./controls.js";
import { strongestFeatures } from "./features.js";

/** @param {App} app @param {number[]} weights @param {number} layer @param {number} head */
function attentionMap(app, weights, layer, head) {
  const { square, flipped } = app.view;
  const most = Math.max(...weights);
  const cells = weights.map((weight, index) => {
    const [x, y] = corner(index, flipped);
    const paint =
      SQUARES[index] === square
        ? { fill: "currentColor" }
        : { fill: ORANGE, opacity: weight / most };
    return svg("rect", { x, y, width: SIDE, height: SIDE, ...paint });
  });
  const isShown = app.view.head?.join(".") === `${layer}.${head}`;
  const title = `Show head ${layer}.${head} on the board. Its largest weight is ${percent(most)}, on ${SQUARES[weights.indexOf(most)]}.`;
  return button(
    [svg("svg", { viewBox: "0 0 360 360" }, cells), `${layer}.${head}`],
    () => app.look({ head: isShown ? null : [layer, head] }),
    { class: "map", title, "aria-pressed": isShown },
  );
}

/** @param {App} app @param {number[][][]} attention */
const attentionMaps = (app, attention) => [
  html("h3", {}, "Where each head looks from here"),
  hint("Pick a head to see it on the board."),
  // The answer may still be the other network's, which has other heads.
  headRows(
    app,
    (layer, head) =>
      attention[layer]?.[head] && attentionMap(app, attention[layer][head], layer, head),
  ),
];

/** @param {App} app */
export function squarePanel(app) {
  if (!app.view.square) return hint("Click a square to see what is active on it.");
  return [
    html("h2", {}, `On ${app.view.square}`, isEdited(app) && ", with the edits"),
    whenAnswered("on-square", wantSquare(app), ({ features, hook, channels, attention }) => [
      features && [
        hint("The features that are strongest on this square."),
        strongestFeatures(app, features),
      ],
      channels && [
        hint(
          `The strongest channels of ${hook} on this square. For features here, give an SAE that reads each square.`,
        ),
        effectsTable(
          "channels",
          channels.map(([channel, value]) => [`channel ${channel}`, value]),
        ),
      ],
      attention && attentionMaps(app, attention),
    ]),
  ];
}
