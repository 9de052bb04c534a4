// The ratings, and the list of moves.

import { isBlacksTurn } from "../../viz/templates/diagram.js";
import { button, html, percent } from "../../viz/templates/dom.js";
import { likeliest, wantBoard, wantMoves } from "./asking.js";
import { play } from "./board.js";
import {
  barCell,
  checkbox,
  hint,
  networkName,
  numberField,
  quietButton,
  whenAnswered,
} from "./controls.js";
import { playedMove } from "./lines.js";

const N_MOVES = 5;

/** @param {App} app */
export function ratingSliders(app) {
  const { view, state, about } = app;
  const together = state.together && view.white_elo === view.black_elo;
  const slider = (/** @type {"white_elo" | "black_elo"} */ side, /** @type {string} */ name) => {
    const rate = (/** @type {number} */ elo) =>
      app.change(together ? { white_elo: elo, black_elo: elo } : { [side]: elo }, {
        gesture: side,
        more: { together },
      });
    const [min, max] = about.slider;
    const oninput = (/** @type {any} */ event) => rate(Number(event.target.value));
    return html(
      "div",
      { class: "slider" },
      html("span", {}, name),
      html("input", {
        id: side,
        type: "range",
        min,
        max,
        step: 10,
        value: view[side],
        oninput,
        "aria-label": `${name}'s rating`,
      }),
      numberField(`Type ${name}'s rating`, view[side], rate, { min: 100, max: 4000 }),
    );
  };
  const join = (/** @type {boolean} */ isOn) =>
    isOn
      ? app.change({ black_elo: view.white_elo }, { more: { together: true } })
      : app.set({ together: false });
  return html(
    "div",
    {},
    slider("white_elo", "White"),
    slider("black_elo", "Black"),
    hint(checkbox("One rating for both", together, join)),
  );
}

/** @param {App} app @param {Column} column @param {Column[]} columns */
function heading({ about }, { network, is_edited }, columns) {
  if (about.networks.length > 1)
    return `${networkName(about, network)}${is_edited ? ", edited" : ""}`;
  return columns.length === 1 ? "probability" : is_edited ? "edited" : "unedited";
}

/** @param {App} app @param {Answers["moves"]} answer */
function moveTable(app, { columns, legal, fen, in_opening }) {
  const played = fen === wantBoard(app).answer?.fen ? playedMove(app.view) : undefined;
  const highest = (/** @type {string} */ uci) =>
    Math.max(...columns.map(({ probs }) => probs[uci]));
  const wanted = [
    ...columns.flatMap(({ probs }) => likeliest(probs).slice(0, N_MOVES)),
    played ?? "",
    app.view.move ?? "",
  ];
  const listed = [...new Set(wanted)]
    .filter((uci) => uci in legal)
    .sort((a, b) => highest(b) - highest(a));
  const isCrowded = columns.length > 2;
  const moveRow = (/** @type {string} */ uci) =>
    html(
      "tr",
      { "data-move": uci, class: uci === played ? "played" : null },
      html(
        "td",
        {},
        button(legal[uci], () => app.look({ move: uci, tab: "why" }), {
          title: "Explain this move",
          "aria-pressed": uci === app.view.move,
        }),
        uci === played && html("span", { class: "tag" }, "played"),
      ),
      columns.map(({ probs, network, is_edited }) =>
        barCell(
          is_edited ? "orange" : network ? "purple" : "blue",
          probs[uci],
          percent(probs[uci], 1),
        ),
      ),
      html(
        "td",
        {},
        quietButton(isCrowded ? "▸" : "Play", () => play(app, uci), {
          "aria-label": `Play ${legal[uci]}`,
          title: "Play it",
        }),
      ),
    );
  return [
    html(
      "table",
      { class: isCrowded ? "crowded" : null },
      html(
        "tr",
        {},
        html("th", {}, `${isBlacksTurn(fen) ? "Black" : "White"}'s move`),
        columns.map((column) => html("th", {}, heading(app, column, columns))),
        html("th", {}),
      ),
      listed.map(moveRow),
      html(
        "tr",
        {
          id: "win",
          title:
            "The value head's expected score for the side to move: a draw counts as half a win.",
        },
        html("td", {}, "Win chance"),
        columns.map(({ win }) => html("td", {}, percent(win, 1))),
      ),
    ),
    in_opening &&
      hint("Maia-2 never saw the first five moves of a game, so its answer here means little."),
  ];
}

/** @param {App} app */
export const moveList = (app) =>
  whenAnswered("moves", wantMoves(app), (answer) => moveTable(app, answer));
