// The live board: what is drawn on it, and what clicks, drags and keys do.

import {
  arrow,
  BLUE,
  board,
  centre,
  corner,
  ORANGE,
  pieceName,
  pieceShape,
  piecesOf,
  SIDE,
  SQUARES,
  woodOf,
} from "../../viz/templates/diagram.js";
import { button, html, morph, svg } from "../../viz/templates/dom.js";
import { explainedMove, likeliest, wantBoard, wantMoves, wantSquare } from "./asking.js";
import { afterMoves, playedMove } from "./lines.js";
import { place } from "./setup.js";

/** @type {Record<string, string>} Castling, by the king's square and its rook's. */
const ONTO_ROOK = { e1h1: "e1g1", e1a1: "e1c1", e8h8: "e8g8", e8a8: "e8c8" };
/** @type {Record<string, number[]>} */
const CURSOR_STEPS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};
export const PURPLE = "#8a4fb0";

/** Play a move if it is legal in the position that is shown. @param {App} app @param {string} uci */
export function play(app, uci) {
  const legal = wantBoard(app).answer?.legal ?? {};
  const move = legal[ONTO_ROOK[uci]]?.startsWith("O-O") ? ONTO_ROOK[uci] : uci;
  if (move in legal) app.change(afterMoves(app.view, [move]));
  else if (`${move}q` in legal) app.set({ promoting: move });
  else return false;
  return true;
}

/** @param {App} app @param {string} square */
function pickSquare(app, square) {
  const { view, state } = app;
  if (state.draft) place(app, { [square]: state.draft.brush });
  else if (!play(app, `${view.square}${square}`))
    app.look({ square, tab: view.tab === "why" ? "square" : view.tab });
}

/** @param {App} app @param {string} from @param {string | null} to */
function drop(app, from, to) {
  const piece = piecesShown(app)[SQUARES.indexOf(from)];
  if (!piece) return;
  if (app.state.draft) place(app, { [from]: "", ...(to && { [to]: piece }) });
  else if (to && !play(app, from + to)) {
    const text = `The ${pieceName(piece)} cannot go from ${from} to ${to} now. To place pieces freely, press Set up.`;
    app.set({ message: { text, isError: true } });
  }
}

/** @param {App} app @param {PointerEvent} event */
function pointed(app, event) {
  const picture = /** @type {SVGSVGElement} */ (
    /** @type {Element} */ (event.currentTarget).firstChild
  );
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(
    picture.getScreenCTM()?.inverse(),
  );
  const [file, row] = [x, y].map((length) => Math.floor(length / SIDE));
  const seen = 8 * (7 - row) + file;
  const isOnBoard = [file, row].every((n) => n >= 0 && n < 8);
  return { x, y, square: isOnBoard ? SQUARES[app.view.flipped ? 63 - seen : seen] : null };
}

/** @param {App} app @returns {Attributes} */
const pointerHandlers = (app) => ({
  onpointerdown(event) {
    const { x, y, square } = pointed(app, event);
    if (event.button || !square) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    app.set({ drag: { from: square, x, y }, cursor: null, promoting: null });
  },
  onpointermove(event) {
    if (!app.state.drag) return;
    // Only the board is drawn again, to keep up with the pointer.
    Object.assign(app.state.drag, pointed(app, event));
    morph(event.currentTarget.firstChild, picture(app));
  },
  onpointerup(event) {
    const [{ drag, draft }, { square }] = [app.state, pointed(app, event)];
    if (!drag) return;
    const { from } = drag;
    app.set({ drag: null });
    if (from === null) place(app, square && draft ? { [square]: draft.brush } : {});
    else if (from === square) pickSquare(app, from);
    else drop(app, from, square);
  },
  onpointercancel: () => app.set({ drag: null }),
});

/** Enter gives the board a cursor. Until then, the arrow keys step through the game. @param {App} app @param {KeyboardEvent} event */
function onKey(app, event) {
  const [{ cursor }, { square, flipped }, step] = [app.state, app.view, CURSOR_STEPS[event.key]];
  if (["Enter", " "].includes(event.key)) {
    if (cursor) pickSquare(app, cursor);
    else app.set({ cursor: square ?? "e4" });
  } else if (cursor && step) {
    const index = SQUARES.indexOf(cursor);
    const [file, rank] = [index % 8, index >> 3].map((n, i) =>
      Math.min(7, Math.max(0, n + (flipped ? -step[i] : step[i]))),
    );
    app.set({ cursor: SQUARES[8 * rank + file] });
  } else return;
  event.preventDefault();
}

/** @param {App} app */
function piecesShown(app) {
  const fen = wantBoard(app).last?.fen;
  return app.state.draft?.pieces ?? (fen ? piecesOf(fen) : SQUARES.map(() => ""));
}

/** The numbers that colour the squares, and what they are. @param {App} app @returns {{values: Effects, caption: string} | null} */
export function heatOf(app) {
  const { tab, move, square, head } = app.view;
  if (app.state.draft) return null;
  if (tab === "square" && square && head) {
    const weights = wantSquare(app).answer?.attention?.[head[0]]?.[head[1]];
    const values = Object.fromEntries(weights?.map((weight, i) => [SQUARES[i], weight]) ?? []);
    return weights
      ? { values, caption: `Orange shows where head ${head.join(".")} looks from ${square}.` }
      : null;
  }
  const explained = tab === "why" && move ? explainedMove(app) : null;
  const why = explained && app.want("why", explained.question).answer;
  if (!why) return null;
  const caption = `Orange pieces speak for ${explained.san}, and blue ones against${why.is_estimate ? ", by estimate" : ""}.`;
  return { values: why.effects.piece ?? {}, caption };
}

/** @param {App} app */
function arrows(app) {
  const { view } = app;
  const moves = wantMoves(app).last;
  if (!moves || moves.fen !== wantBoard(app).last?.fen) return [];
  // Two columns are compared: this network with its edits and without, or else both networks.
  const own = moves.columns.filter(({ network }) => network === view.network);
  const columns = own.length > 1 ? own : moves.columns.filter(({ is_edited }) => !is_edited);
  const shown = columns.map(({ probs }) =>
    likeliest(probs).filter((uci, i) => (i < 3 && probs[uci] > 0.03) || uci === view.move),
  );
  const likely = columns.map(({ probs, network, is_edited }, i) =>
    shown[i].map((uci) => {
      const fill = is_edited ? ORANGE : network ? PURPLE : BLUE;
      // Each has half of an arrow that they share, since their colours would mix.
      const side = shown[1 - i]?.includes(uci) ? 2 * i - 1 : 0;
      return arrow(uci, view.flipped, { fill }, probs[uci], side);
    }),
  );
  const played = playedMove(view) ?? "";
  const outline = {
    class: "played",
    fill: "none",
    stroke: "#111",
    "stroke-width": 1.5,
    opacity: 1,
  };
  return [
    ...likely.flat(),
    ...(played in moves.legal ? [arrow(played, view.flipped, outline, 0.4)] : []),
  ];
}

/** What is painted over each square, under its piece. @param {App} app @returns {[string, Attributes][]} */
function tints(app) {
  const now = app.state.draft ? null : wantBoard(app).last;
  const values = heatOf(app)?.values ?? {};
  const reach = Math.max(...Object.values(values).map(Math.abs), 1e-9);
  /** @type {[string, Attributes][]} */
  const found = Object.entries(values).map(([square, x]) => [
    square,
    { class: "heat", fill: x > 0 ? ORANGE : BLUE, opacity: (0.8 * Math.abs(x)) / reach },
  ]);
  const last = { class: "last", fill: "#9bc700", opacity: 0.45 };
  if (now?.last && !found.length)
    found.push([now.last.slice(0, 2), last], [now.last.slice(2, 4), last]);
  if (now?.check)
    found.push([now.check, { class: "check", fill: "#e00", opacity: 0.6, rx: SIDE / 2 }]);
  return found;
}

/** @param {App} app */
function picture(app) {
  const [{ flipped, square }, { drag, draft, cursor }, pieces] = [
    app.view,
    app.state,
    piecesShown(app),
  ];
  const held = drag && (drag.from ? pieces[SQUARES.indexOf(drag.from)] : draft?.brush);
  const drawn = board(
    "100%",
    flipped,
    (i) => ({ piece: SQUARES[i] !== drag?.from && pieces[i], fill: woodOf(i) }),
    12,
  );
  /** @param {string} name @param {Attributes} paint */
  const cover = (name, paint, inset = 0) => {
    const [x, y] = corner(SQUARES.indexOf(name), flipped).map((length) => length + inset);
    return svg("rect", { x, y, width: SIDE - 2 * inset, height: SIDE - 2 * inset, ...paint });
  };
  for (const [name, paint] of tints(app))
    drawn.querySelector(`[data-square=${name}] rect`)?.after(cover(name, paint));
  const from = draft ? null : (drag?.from ?? square);
  const targets = Object.keys(wantBoard(app).answer?.legal ?? {}).filter(
    (uci) => uci.slice(0, 2) === from,
  );
  const frame = { fill: "none", stroke: "#111", "stroke-width": 2.5 };
  drawn.append(
    svg(
      "g",
      { "pointer-events": "none" },
      !draft && arrows(app),
      targets.map((uci) => {
        const [cx, cy] = centre(uci.slice(2, 4), flipped);
        return svg("circle", { cx, cy, r: 5, fill: "#2b7a3d", opacity: 0.7 });
      }),
      !draft && square && cover(square, frame, 1.5),
      cursor && cover(cursor, { ...frame, "stroke-dasharray": "4 3" }, 4),
      held && pieceShape(held, { x: drag.x - SIDE / 2, y: drag.y - SIDE / 2 }),
    ),
  );
  return drawn;
}

/** @param {App} app @param {string} move */
function promotionChoice(app, move) {
  const choice = (/** @type {string} */ letter) => {
    const piece = move[3] === "8" ? letter.toUpperCase() : letter;
    const label = `Promote to ${pieceName(piece).split(" ")[1]}`;
    return button(
      svg("svg", { viewBox: "0 0 45 45" }, pieceShape(piece)),
      () => play(app, move + letter),
      { "aria-label": label, title: label },
    );
  };
  return html(
    "div",
    { id: "promotion", class: "pieces" },
    [..."qrbn"].map(choice),
    button("Cancel", () => app.set({ promoting: null })),
  );
}

/** @param {App} app */
export function liveBoard(app) {
  const { cursor, promoting } = app.state;
  const label = cursor
    ? `Chess board, with the cursor on ${cursor}. Enter picks the square, and Escape removes the cursor.`
    : "Chess board. Enter gives it a cursor.";
  const keys = {
    onkeydown: (/** @type {KeyboardEvent} */ event) => onKey(app, event),
    onblur: () => cursor && app.set({ cursor: null }),
  };
  return html(
    "div",
    { id: "stage" },
    html(
      "div",
      {
        id: "board",
        tabindex: 0,
        role: "application",
        "aria-label": label,
        ...keys,
        ...pointerHandlers(app),
      },
      picture(app),
    ),
    promoting && promotionChoice(app, promoting),
  );
}
