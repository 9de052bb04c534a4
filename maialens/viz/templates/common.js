"use strict";
// What the pages share. Data only ever becomes text nodes and attribute values, never markup.

const BLUE = "#0072b2", ORANGE = "#d55e00", MARKED = "#f0873c";
const PIECES = { p: "pawn", n: "knight", b: "bishop", r: "rook", q: "queen", k: "king" };
const SQUARES = [..."12345678"].flatMap((rank) => [..."abcdefgh"].map((file) => file + rank));

const $ = (selector) => document.querySelector(selector);
const percent = (x, digits = 0) => `${(100 * x).toFixed(digits)}%`;
const colourOf = (piece) => (piece === piece.toLowerCase() ? "black" : "white");
const woodOf = (index) => ((index + (index >> 3)) % 2 ? "#f4e9d6" : "#d9bf9b");
const piecesOf = (fen) => fen.split(" ")[0].replace(/\d/g, (n) => " ".repeat(n)).split("/").reverse().join("");

const maker = (namespace) => (tag, attributes, ...children) => {
  const node = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
};
const html = maker("1999/xhtml"), svg = maker("2000/svg");

function corner(index, flipped) {
  const seen = flipped ? 63 - index : index;
  return [45 * (seen % 8), 45 * (7 - (seen >> 3))];
}

function board(size, flipped, square) {
  const drawn = svg("svg", { width: size, height: size, viewBox: "-22 0 382 382", role: "img" });
  for (let i = 0; i < 8; i++) {
    const file = flipped ? 7 - i : i, rank = flipped ? i : 7 - i, style = "font-size: 20px";
    drawn.append(svg("text", { x: 45 * i + 17, y: 378, style }, "abcdefgh"[file]));
    drawn.append(svg("text", { x: -18, y: 45 * i + 30, style }, rank + 1));
  }
  for (let index = 0; index < 64; index++) {
    const [x, y] = corner(index, flipped);
    const { piece, tip, ...look } = square(index);
    const cell = svg("g", { "data-square": SQUARES[index] },
      svg("rect", { x, y, width: 45, height: 45, ...look }), tip ? svg("title", {}, tip) : []);
    if (piece) cell.append(svg("use", { href: `#${colourOf(piece)}-${PIECES[piece.toLowerCase()]}`, x, y }));
    drawn.append(cell);
  }
  return drawn;
}

function arrow(uci, flipped, fill, strength = 0.5) {
  const [[x0, y0], [x1, y1]] = [0, 2].map((at) => corner(SQUARES.indexOf(uci.slice(at, at + 2)), flipped));
  const length = Math.hypot(x1 - x0, y1 - y0), turn = Math.atan2(y1 - y0, x1 - x0) * 180 / Math.PI;
  const half = 1.2 + 5.5 * strength, head = 5 + 2 * half;
  return svg("path", { d: `M10 ${-half} H${length - 20} V${-head} L${length - 3} 0 L${length - 20} ${head} V${half} H10z`, fill,
    opacity: 0.5 + 0.5 * strength, transform: `translate(${x0 + 22.5} ${y0 + 22.5}) rotate(${turn})`, "data-move": uci });
}

// A position from its mover's side, with a square marked, and arrows for a move and its rival.
function diagram(fen, size, marked, moves = []) {
  const pieces = piecesOf(fen), flipped = fen.split(" ")[1] === "b";
  const drawn = board(size, flipped, (index) => ({
    piece: pieces[index].trim(),
    fill: SQUARES[index] === marked ? MARKED : woodOf(index),
  }));
  drawn.append(...moves.map((move, i) => arrow(move, flipped, i ? BLUE : ORANGE)));
  return drawn;
}

function position([fen, elo, activation], firedOn, marked = firedOn, moves = []) {
  const side = fen.split(" ")[1] === "b" ? "Black" : "White";
  const text = `${activation.toPrecision(3)}${firedOn ? ` on ${firedOn}` : ""} · ${side}, ${elo}`;
  return html("figure", { title: fen }, diagram(fen, 170, marked, moves), html("figcaption", {}, text));
}
