// Drawing chess boards. A square is 45 units wide, as python-chess's pieces are.

import { html, range, svg } from "./dom.js";

export const BLUE = "#0072b2";
export const ORANGE = "#d55e00";
export const SIDE = 45;
export const SQUARES = [..."12345678"].flatMap((rank) =>
  [..."abcdefgh"].map((file) => file + rank),
);
const MARKED = "#f0873c";
/** @type {Record<string, string>} */
const PIECES = { p: "pawn", n: "knight", b: "bishop", r: "rook", q: "queen", k: "king" };

/** Such as "white rook" for "R". @param {string} piece */
export const pieceName = (piece) =>
  `${piece === piece.toLowerCase() ? "black" : "white"} ${PIECES[piece.toLowerCase()]}`;

/** @param {string} piece @param {Attributes} attributes */
export const pieceShape = (piece, attributes = {}) =>
  svg("use", { href: `#${pieceName(piece).replace(" ", "-")}`, ...attributes });

/** @param {number} index */
export const woodOf = (index) => ((index + (index >> 3)) % 2 ? "#f4e9d6" : "#d9bf9b");

/** The piece on each square from a1 to h8, or "". @param {string} fen */
export function piecesOf(fen) {
  const ranks = fen
    .split(" ")[0]
    .replace(/\d/g, (n) => " ".repeat(Number(n)))
    .split("/");
  return [...ranks.reverse().join("")].map((piece) => piece.trim());
}

/** @param {string} fen */
export const isBlacksTurn = (fen) => fen.split(" ")[1] === "b";

/** The top left of a square. @param {number} index @param {boolean} flipped */
export function corner(index, flipped) {
  const seen = flipped ? 63 - index : index;
  return [SIDE * (seen % 8), SIDE * (7 - (seen >> 3))];
}

/** @param {string} square @param {boolean} flipped */
export const centre = (square, flipped) =>
  corner(SQUARES.indexOf(square), flipped).map((length) => length + SIDE / 2);

/**
 * @param {number | string} size @param {boolean} flipped
 * @param {(index: number) => {piece?: string | false, tip?: string} & Attributes} look
 */
export function board(size, flipped, look, letters = 20) {
  const style = `font-size: ${letters}px`;
  const edges = range(8).flatMap((i) => [
    svg("text", { x: SIDE * i + 17, y: 358 + letters, style }, "abcdefgh"[flipped ? 7 - i : i]),
    svg("text", { x: 2 - letters, y: SIDE * i + 29, style }, flipped ? i + 1 : 8 - i),
  ]);
  const squares = SQUARES.map((name, index) => {
    const [x, y] = corner(index, flipped);
    const { piece, tip, ...paint } = look(index);
    return svg(
      "g",
      { "data-square": name },
      svg("rect", { x, y, width: SIDE, height: SIDE, ...paint }),
      tip ? svg("title", {}, tip) : [],
      piece ? pieceShape(piece, { x, y }) : [],
    );
  });
  const viewBox = `${-letters - 2} 0 ${362 + letters} ${362 + letters}`;
  return svg("svg", { width: size, height: size, viewBox, role: "img" }, edges, squares);
}

/**
 * An arrow or, with a `side` of -1 or 1, its left or right half.
 * @param {string} uci @param {boolean} flipped @param {Attributes} paint
 */
export function arrow(uci, flipped, paint, strength = 0.5, side = 0) {
  const [[x0, y0], [x1, y1]] = [0, 2].map((at) => centre(uci.slice(at, at + 2), flipped));
  const tip = Math.hypot(x1 - x0, y1 - y0) - 3;
  const [half, neck] = [1.2 + 5.5 * strength, tip - 17];
  const head = 5 + 2 * half;
  const [left, right] = [side > 0 ? 0 : -1, side < 0 ? 0 : 1];
  return svg("path", {
    d: `M10 ${left * half} H${neck} V${left * head} L${tip} 0 L${neck} ${right * head} V${right * half} H10z`,
    transform: `translate(${x0} ${y0}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`,
    opacity: 0.5 + 0.5 * strength,
    "data-move": uci,
    ...paint,
  });
}

/**
 * A position, by default from its mover's side, with squares marked, and arrows for a move and its rival.
 * @param {string} fen @param {number} size @param {unknown[]} marked @param {string[]} moves
 */
export function diagram(fen, size, marked, moves = [], flipped = isBlacksTurn(fen)) {
  const pieces = piecesOf(fen);
  const drawn = board(size, flipped, (index) => ({
    piece: pieces[index],
    fill: marked.includes(SQUARES[index]) ? MARKED : woodOf(index),
  }));
  drawn.append(...moves.map((move, i) => arrow(move, flipped, { fill: i ? BLUE : ORANGE })));
  return drawn;
}

/**
 * A position in which a feature is active.
 * @param {Example} example @param {{size?: number, marked?: string, moves?: string[]}} options
 * @param {Child[]} more
 */
export function exampleFigure([fen, elo, activation, square], options, ...more) {
  const { size = 170, marked = square, moves = [] } = options;
  const where = square ? ` on ${square}` : "";
  const caption = `${activation.toPrecision(3)}${where} · ${isBlacksTurn(fen) ? "Black" : "White"}, ${elo}`;
  return html(
    "figure",
    { title: fen },
    diagram(fen, size, [marked], moves),
    html("figcaption", {}, caption, more),
  );
}

/** A picture as a file of its own, with the pieces' shapes. @param {Element} picture @param {Element} shapes */
export function asSvgFile(picture, shapes) {
  const copy = /** @type {Element} */ (picture.cloneNode(true));
  copy.prepend(shapes.cloneNode(true));
  copy.setAttribute("font-family", "sans-serif");
  return new XMLSerializer().serializeToString(copy);
}
