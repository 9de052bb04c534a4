// Setting up a position. It stays a draft, which nothing else touches, until Done is pressed.

import { pieceName, pieceShape, piecesOf, SQUARES } from "../../viz/templates/diagram.js";
import { button, html, range, svg } from "../../viz/templates/dom.js";
import { checkbox, hint, row, select } from "./controls.js";
import { onLine, STARTING_FEN } from "./lines.js";

const CASTLINGS = [
  { right: "K", label: "White O-O", needs: { e1: "K", h1: "R" } },
  { right: "Q", label: "White O-O-O", needs: { e1: "K", a1: "R" } },
  { right: "k", label: "Black O-O", needs: { e8: "k", h8: "r" } },
  { right: "q", label: "Black O-O-O", needs: { e8: "k", a8: "r" } },
];

/** @param {string} fen @returns {Draft} */
export function draftOf(fen, brush = "") {
  const [, turn, castling, , , moveNumber] = fen.split(" ");
  return { pieces: piecesOf(fen), turn: turn === "b" ? "b" : "w", castling, brush, moveNumber };
}

/** The castlings whose king and rook are at home. @param {Draft} draft */
const possibleCastlings = ({ pieces }) =>
  CASTLINGS.filter(({ needs }) =>
    Object.entries(needs).every(([square, piece]) => pieces[SQUARES.indexOf(square)] === piece),
  );

/** @param {Draft} draft */
function fenOf(draft) {
  const rank = (/** @type {number} */ i) =>
    draft.pieces
      .slice(8 * i, 8 * i + 8)
      .map((piece) => piece || " ")
      .join("")
      .replace(/ +/g, (gap) => `${gap.length}`);
  const rights = possibleCastlings(draft)
    .map(({ right }) => right)
    .filter((right) => draft.castling.includes(right));
  return [
    range(8).reverse().map(rank).join("/"),
    draft.turn,
    rights.join("") || "-",
    "-",
    0,
    draft.moveNumber,
  ].join(" ");
}

/** @param {App} app @param {Record<string, string>} changes The new piece on each of some squares. */
export function place(app, changes) {
  const pieces = app.state.draft?.pieces.map((old, i) => changes[SQUARES[i]] ?? old);
  app.changeDraft({ pieces });
}

/** @param {App} app @param {Draft} draft */
export function setupPanel(app, draft) {
  const edit = app.changeDraft;
  const line = { fen: fenOf(draft), moves: [] };
  const { answer, error } = app.want("read", { text: line.fen });
  const possible = possibleCastlings(draft);
  const lost = CASTLINGS.filter(
    (one) => draft.castling.includes(one.right) && !possible.includes(one),
  );
  const swatch = (/** @type {string} */ piece) => {
    const pick = () => app.set({ draft: { ...draft, brush: piece } });
    // The board follows the pointer from here on, as it does for its own pieces.
    const lift = (/** @type {any} */ event) => {
      if (event.button || !piece) return;
      event.target.getRootNode().getElementById("board").setPointerCapture(event.pointerId);
      app.set({ draft: { ...draft, brush: piece }, drag: { from: null, x: -999, y: -999 } });
    };
    return button(piece ? svg("svg", { viewBox: "0 0 45 45" }, pieceShape(piece)) : "Erase", pick, {
      "aria-label": piece ? pieceName(piece) : null,
      "aria-pressed": piece === draft.brush,
      onpointerdown: lift,
    });
  };
  const castling = (/** @type {typeof CASTLINGS[0]} */ one) => {
    const give = (/** @type {boolean} */ isOn) =>
      edit({ castling: draft.castling.replace(one.right, "") + (isOn ? one.right : "") });
    return checkbox(one.label, possible.includes(one) && draft.castling.includes(one.right), give, {
      disabled: !possible.includes(one),
    });
  };
  const done = () =>
    app.change(
      { ...onLine(app.view, line, 0, "Set-up position"), square: null },
      { more: { draft: null } },
    );
  return html(
    "div",
    { id: "setup" },
    html("div", { class: "row pieces palette" }, [..."KQRBNP", "", ..."kqrbnp"].map(swatch)),
    html("div", { class: "row castling" }, CASTLINGS.map(castling)),
    row(
      select(
        "To move",
        [
          ["w", "White"],
          ["b", "Black"],
        ],
        draft.turn,
        (turn) => edit({ turn: turn === "b" ? "b" : "w" }),
      ),
      button("Clear", () => edit({ pieces: SQUARES.map(() => ""), castling: "" })),
      button("Starting position", () => edit(draftOf(STARTING_FEN, draft.brush))),
    ),
    row(
      button("Done", done, { disabled: !answer, class: "main" }),
      button("Cancel", () => app.set({ draft: null })),
      html(
        "button",
        { type: "button", onclick: app.undo, "aria-disabled": !app.state.pastDrafts.length },
        "Undo",
      ),
      button("Flip", () => app.look({ flipped: !app.view.flipped })),
    ),
    html("p", { class: "message error", role: "alert" }, error),
    lost.length > 0 &&
      hint(
        `${lost.map((one) => one.label).join(" and ")} will be lost, as the king or the rook is not at home.`,
      ),
    hint(
      "Drag pieces onto the board or off it, or pick one and click squares. The new position has no history.",
    ),
  );
}
