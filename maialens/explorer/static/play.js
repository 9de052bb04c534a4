// The buttons under the board, and playing against the model.

import { isBlacksTurn } from "../../viz/templates/diagram.js";
import { button, html } from "../../viz/templates/dom.js";
import { likeliest, wantBoard, wantMoves } from "./asking.js";
import { heatOf } from "./board.js";
import { row, select } from "./controls.js";
import { afterMoves, onLine, playedMove, STARTING_FEN, step } from "./lines.js";
import { draftOf } from "./setup.js";

/** @param {App} app */
function isModelsTurn(app) {
  const fen = wantBoard(app).answer?.fen;
  return fen !== undefined && app.view.opponent === (isBlacksTurn(fen) ? "black" : "white");
}

/** The change that makes the model's reply, if one is due. @param {App} app */
export function dueReply(app) {
  const { view } = app;
  if (!isModelsTurn(app) || view.ply < view.moves.length || app.state.draft) return null;
  const moves = wantMoves(app).answer;
  const column = moves?.columns.findLast((one) => one.network === view.network);
  return column && !moves?.ending ? afterMoves(view, [likeliest(column.probs)[0]]) : null;
}

/** The line up to a ply, as all that is on the board. @param {View} view @param {number} ply */
const cutAt = (view, ply) => onLine(view, { fen: view.fen, moves: view.moves.slice(0, ply) });

/** What the marks on the board mean, or how the game has ended. @param {App} app */
export function caption(app) {
  const [{ answer, error }, played] = [wantBoard(app), playedMove(app.view)];
  const ofGame =
    played && answer && `The outlined arrow is the game's move, ${answer.legal[played]}.`;
  const text = error ?? answer?.ending ?? heatOf(app)?.caption ?? ofGame ?? app.view.title;
  return html(
    "p",
    { id: "caption", class: error || answer?.ending ? "strong" : "hint", role: "status" },
    text,
  );
}

/** @param {App} app */
export function boardButtons(app) {
  const { view, state } = app;
  const fen = wantBoard(app).last?.fen ?? STARTING_FEN;
  // These are meant to be clicked again and again, so every click counts.
  const repeating = (
    /** @type {string} */ sign,
    /** @type {string} */ label,
    /** @type {() => void} */ onclick,
    disabled = false,
  ) =>
    html(
      "button",
      { type: "button", onclick, "aria-label": label, title: label, "aria-disabled": disabled },
      sign,
    );
  const choose = (/** @type {string} */ side) =>
    app.change(
      side
        ? { ...cutAt(view, view.ply), opponent: /** @type {Colour} */ (side) }
        : { opponent: null },
    );
  const beforeOwnMove = view.ply - (isModelsTurn(app) ? 1 : 2);
  const newGame = () =>
    app.change({
      ...onLine(view, { fen: STARTING_FEN, moves: [] }, 0, ""),
      square: null,
      flipped: view.opponent === "white",
    });
  return [
    row(
      repeating("⇤", "First position", () => step(app, 0)),
      repeating("←", "Previous position", () => step(app, view.ply - 1)),
      repeating("→", "Next position", () => step(app, view.ply + 1)),
      repeating("⇥", "Last position", () => step(app, view.moves.length)),
      repeating("Undo", "Undo", app.undo, !state.past.length),
      repeating("Redo", "Redo", app.redo, !state.future.length),
      button("Flip", () => app.look({ flipped: !view.flipped })),
      button("Set up", () =>
        app.set({ draft: draftOf(fen), pastDrafts: [], futureDrafts: [], message: null }),
      ),
    ),
    row(
      select(
        "Model plays",
        [
          ["", "no one"],
          ["white", "White"],
          ["black", "Black"],
        ],
        view.opponent ?? "",
        choose,
      ),
      button("New game", newGame),
      view.opponent &&
        button("Take back", () => app.change(cutAt(view, beforeOwnMove)), {
          disabled: beforeOwnMove < 0,
        }),
    ),
  ];
}
