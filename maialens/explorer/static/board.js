// The live board: it draws a scene, and reports the squares that are clicked, dragged between or keyed.

function liveBoard({ onSquare, onDrag }) {
  const frame = html("div", { id: "board", tabindex: 0, role: "application",
    "aria-label": "Chess board. Arrow keys move the cursor, and Enter picks its square." });
  let scene, cursor = null, drag = null;

  function draw(next = scene) {
    scene = next;
    const { fen, flipped, arrows, heat, picked, targets } = scene, pieces = piecesOf(fen);
    const drawn = board("100%", flipped, (index) => ({ piece: pieces[index].trim(), fill: woodOf(index) }));
    const reach = Math.max(...Object.values(heat).map(Math.abs), 1e-9);
    for (const cell of drawn.querySelectorAll("[data-square]")) {
      const name = cell.dataset.square, [x, y] = corner(SQUARES.indexOf(name), flipped), box = { x, y, width: 45, height: 45 };
      if (heat[name]) {
        cell.firstChild.after(svg("rect", { ...box, class: "heat", fill: heat[name] > 0 ? ORANGE : BLUE, opacity: 0.8 * Math.abs(heat[name]) / reach }));
      }
      if (targets.includes(name)) cell.append(svg("circle", { cx: x + 22.5, cy: y + 22.5, r: 5, fill: "#2b7a3d", opacity: 0.7 }));
      if (name === picked || name === cursor) {
        cell.append(svg("rect", { x: x + 1.5, y: y + 1.5, width: 42, height: 42, fill: "none", stroke: "#111", "stroke-width": 2.5,
          "stroke-dasharray": name === picked ? "none" : "4 3" }));
      }
    }
    drawn.append(...arrows.map(({ uci, colour, strength }) => arrow(uci, flipped, colour, strength)));
    frame.replaceChildren(drawn);
  }

  function at(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(frame.firstChild.getScreenCTM().inverse());
    const [file, row] = [x, y].map((length) => Math.floor(length / 45)), seen = 8 * (7 - row) + file;
    const isOn = [file, row].every((n) => n >= 0 && n < 8);
    return { x, y, square: isOn ? SQUARES[scene.flipped ? 63 - seen : seen] : null };
  }

  frame.onpointerdown = (event) => {
    if (!scene || event.button) return;
    [drag, cursor] = [at(event), null];
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointermove = (event) => {
    const piece = drag?.square && frame.querySelector(`[data-square=${drag.square}] use`);
    if (!piece) return;
    const { x, y } = at(event);
    frame.firstChild.append(piece.parentNode);
    piece.setAttribute("transform", `translate(${x - drag.x} ${y - drag.y})`);
  };
  frame.onpointerup = (event) => {
    const from = drag?.square, to = drag && at(event).square;
    drag = null;
    if (!from) return;
    draw();
    if (from === to) onSquare(to);
    else onDrag(from, to);
  };
  frame.onkeydown = (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    if (!scene || !(step || (cursor && ["Enter", " "].includes(event.key)))) return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return onSquare(cursor);
    const index = SQUARES.indexOf(cursor ?? scene.picked ?? "e4"), sign = scene.flipped ? -1 : 1;
    const [file, rank] = [index % 8, index >> 3].map((n, i) => Math.min(7, Math.max(0, n + sign * step[i])));
    cursor = SQUARES[8 * rank + file];
    frame.setAttribute("aria-label", `Chess board, cursor on ${cursor}`);
    draw();
  };

  function asFile() {
    const copy = frame.firstChild.cloneNode(true);
    for (const side of ["width", "height"]) copy.setAttribute(side, 480);
    copy.prepend(shapes().firstChild);
    return new XMLSerializer().serializeToString(copy);
  }

  return { frame, draw, asFile };
}

// SHAPES is python-chess's drawings of the pieces, and holds nothing of a user's.
function shapes() {
  const source = `<svg xmlns="http://www.w3.org/2000/svg" width="0" height="0" style="position: absolute"><defs>${SHAPES}</defs></svg>`;
  return document.importNode(new DOMParser().parseFromString(source, "image/svg+xml").documentElement, true);
}

// The FEN with other pieces on some squares. Castling rights that no longer apply are dropped by the server.
function withPieces(fen, changes) {
  const pieces = [...piecesOf(fen)], [, turn, castling, , , fullMoves] = fen.split(" ");
  for (const [square, piece] of Object.entries(changes)) pieces[SQUARES.indexOf(square)] = piece;
  const ranks = pieces.join("").match(/.{8}/g).reverse().map((rank) => rank.replace(/ +/g, (gap) => gap.length));
  return [ranks.join("/"), turn, castling, "-", 0, fullMoves].join(" ");
}
