// Each move's probability by rating.

import { isBlacksTurn } from "../../viz/templates/diagram.js";
import { html, percent, svg } from "../../viz/templates/dom.js";
import { editedOf, isEdited, wantMoves } from "./asking.js";
import { hint, networkName, onRequest, whenAnswered } from "./controls.js";
import { playedMove } from "./lines.js";

const COLOURS = ["#3d9bd6", "#e0731d", "#1fa87f", "#cc79a7", "#a08c00", "#888888", "#7a6fe0"];
const [LEFT, RIGHT, TOP, BOTTOM] = [34, 184, 8, 118];

/** The ratings at which another move has become the top one. @param {Answers["curves"]} answer */
const changesIn = ({ elos, top }) =>
  top.flatMap((move, i) =>
    i && move !== top[i - 1] ? [{ move, elo: elos[i], before: elos[i - 1] }] : [],
  );

/** @param {App} app @param {Answers["curves"]} answer */
function chart(app, answer) {
  const [{ elos, curves }, { view }, now] = [answer, app, wantMoves(app).last];
  const peak = (/** @type {string} */ san) => Math.max(...curves[san]);
  const marked = [view.move, playedMove(view)]
    .map((uci) => now?.legal[uci ?? ""] ?? "")
    .filter((san) => san in curves);
  const shown = [
    ...new Set([
      ...Object.keys(curves)
        .sort((a, b) => peak(b) - peak(a))
        .slice(0, 5),
      ...marked,
    ]),
  ];
  const [first, last, highest] = [elos[0], elos[elos.length - 1], peak(shown[0])];
  const x = (/** @type {number} */ elo) => LEFT + ((RIGHT - LEFT) * (elo - first)) / (last - first);
  const y = (/** @type {number} */ p) => BOTTOM - ((BOTTOM - TOP) * p) / highest;
  const rule = (/** @type {number} */ elo, /** @type {Attributes} */ look) =>
    svg("path", { d: `M${x(elo)} ${TOP} V${BOTTOM}`, stroke: "currentColor", ...look });
  const end = (/** @type {string} */ san) => curves[san][elos.length - 1];
  let labelY = BOTTOM + 12;
  const curve = (/** @type {string} */ san, /** @type {number} */ rank) => {
    const colour = COLOURS[shown.toSorted().indexOf(san)];
    // From the lowest up, each label stays above the one before, and leaves room for the rest.
    const highestY = TOP + 4 + 12 * (shown.length - 1 - rank);
    labelY = Math.max(Math.min(y(end(san)) + 4, labelY - 12), highestY);
    return svg(
      "g",
      {},
      svg("polyline", {
        points: curves[san].map((p, i) => `${x(elos[i])},${y(p)}`).join(" "),
        stroke: colour,
        fill: "none",
        "stroke-width": 2,
      }),
      svg("text", { x: RIGHT + 4, y: labelY, style: `fill: ${colour}; font-weight: 600` }, san),
    );
  };
  return svg(
    "svg",
    { viewBox: "0 0 228 150", role: "img", "aria-label": "Each move's probability by rating" },
    svg("path", {
      d: `M${LEFT} ${TOP} V${BOTTOM} H${RIGHT}`,
      stroke: "currentColor",
      fill: "none",
      opacity: 0.5,
    }),
    [0, highest].map((p) =>
      svg("text", { x: LEFT - 4, y: y(p) + 4, "text-anchor": "end" }, percent(p)),
    ),
    [1000, 1500, 2000, 2500].map((elo) =>
      svg("text", { x: x(elo), y: 132, "text-anchor": "middle" }, elo),
    ),
    svg(
      "text",
      { x: (LEFT + RIGHT) / 2, y: 146, "text-anchor": "middle" },
      view.white_elo === view.black_elo ? "rating of both players" : "the mover's rating",
    ),
    changesIn(answer).map(({ elo, before }) =>
      rule((elo + before) / 2, { "stroke-dasharray": "2 3" }),
    ),
    now &&
      rule(isBlacksTurn(now.fen) ? view.black_elo : view.white_elo, {
        opacity: 0.18,
        "stroke-width": 6,
      }),
    shown.toSorted((a, b) => end(a) - end(b)).map(curve),
  );
}

/** @param {Answers["curves"]} answer */
function summary(answer) {
  const { elos, top, plays_like: like } = answer;
  // The change lies somewhere between two of the ratings that were run.
  const later = changesIn(answer)
    .map(({ move, elo }) => `, then ${move} by ${elo}`)
    .join("");
  const meaning = "The KL divergence between the two lists of probabilities. 0 means the same.";
  return [
    html(
      "p",
      { id: "changes" },
      `The top move is ${top[0]}${later || ` from ${elos[0]} to ${elos.at(-1)}`}.`,
    ),
    like &&
      html(
        "p",
        { id: "like" },
        like.kl <= like.before
          ? `With the edits it plays most like ${like.elo} here`
          : `The edits make it different, and not more like any rating. The nearest is ${like.elo}`,
        html(
          "span",
          { class: "hint", title: meaning },
          ` (distance ${Math.abs(like.kl).toFixed(3)}, from ${Math.abs(like.before).toFixed(3)}).`,
        ),
      ),
  ];
}

/** @param {App} app */
export function ratingCurves(app) {
  const [name, question] = [networkName(app.about, app.view.network), { view: editedOf(app.view) }];
  if (!app.network.takes_ratings) return hint(`${name} takes no rating.`);
  const title = html(
    "h3",
    {},
    "By rating",
    app.about.networks.length > 1 && `, in ${name}`,
    isEdited(app) && ", with the edits",
  );
  return onRequest(app, "Draw the moves by rating", question, () =>
    whenAnswered("curves", app.want("curves", question), (answer) => [
      title,
      chart(app, answer),
      summary(answer),
    ]),
  );
}
