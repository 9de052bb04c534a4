// A feature's card, and the search for features. The feature browser and the explorer share them.

const signed = (x, digits = 0) => (x < 0 ? "−" : "+") + percent(Math.abs(x), digits);
const FILLERS = ["is", "a", "an", "the", "of", "on"];

// A page that is opened from disk may have no `navigator.clipboard`.
function copy(text) {
  const field = html("textarea", { style: "position: fixed; opacity: 0" }, text), focused = document.activeElement;
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  focused?.focus();
}

// The features whose number, name or concept has all the words, each with its best such concept.
function searchFeatures({ rows }, text) {
  const wordsOf = (phrase) => phrase.toLowerCase().split(/[\s_]+/).filter((word) => word && !FILLERS.includes(word));
  const wanted = wordsOf(text), known = new Map();
  const has = (phrase) => {
    if (!known.has(phrase)) known.set(phrase, wanted.every((word) => wordsOf(phrase).some((own) => own.startsWith(word))));
    return known.get(phrase);
  };
  return rows.flatMap(([density, rating, concepts, name], id) => {
    const isNamed = text.trim() === `${id}` || (name && has(name));
    const [concept, auc] = concepts.find(([one]) => has(one)) ?? (isNamed && concepts[0] || ["", 0]);
    return concept || isNamed || !wanted.length ? [{ id, name, concept, auc, density, rating }] : [];
  });
}

function company(squares) {
  const strongest = Math.max(...squares.map(([, r]) => Math.abs(r)), 1e-9);
  return board(230, false, (index) => {
    const [piece, r] = squares[index], share = Math.abs(r) / strongest;
    return {
      piece: share >= 0.3 && piece,
      tip: `${piece}: r = ${r}`,
      fill: r > 0 ? ORANGE : BLUE,
      "fill-opacity": 0.85 * share,
      stroke: "#8884",
    };
  });
}

function bars(values, xLabel, yLabel, [first, last]) {
  const top = Math.max(...values, 1e-9), width = 220 / values.length;
  const label = (x, y, anchor, text, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, text);
  return svg("svg", { width: 285, height: 165, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
    values.map((value, i) => svg("rect",
      { x: 56 + i * width, y: 128 - 120 * value / top, width: width - 1, height: 120 * value / top, fill: BLUE },
      svg("title", {}, value))),
    svg("path", { d: "M55 8 V128 H276", stroke: "#666", fill: "none" }),
    label(51, 14, "end", Number(top.toPrecision(3))), label(51, 128, "end", 0),
    label(55, 142, "start", first), label(276, 142, "end", last), label(165, 158, "middle", xLabel),
    label(-68, 14, "middle", yLabel, { transform: "rotate(-90)" }));
}

function section(title, note, ...content) {
  return html("section", {}, html("h3", {}, title), html("p", {}, note), ...content);
}

function pairs(rows, format) {
  return html("table", {}, rows.map(([name, value]) => html("tr", {}, html("td", {}, name), html("td", {}, format(value, name)))));
}

// A concept names its square from the mover's side, and a board is the real one.
function squareOf(concept, fen) {
  const [, square] = concept.match(/_([a-h][1-8])(?:_|$)/) ?? [];
  const isTurned = (fen.split(" ")[1] === "b") !== /^capture_possible.*opponent$/.test(concept);
  return square && SQUARES[SQUARES.indexOf(square) ^ (isTurned ? 56 : 0)];
}

// `action` is what a click on a board does: its label, and a function of the FEN and both ratings.
function featureCard(title, feature, counts, [label, action], concept = feature.concepts[0]?.[0] ?? "") {
  const heading = html("h2", {}, title, feature.name && `: ${feature.name}`);
  if (!feature.density) return [heading, html("p", {}, "It is active in none of these positions.")];
  const strongest = Math.max(...feature.squares.map(([, r]) => Math.abs(r))), effect = (x) => signed(x, 1);
  const boards = (rows, first) => html("div", { class: "boards" }, rows.map((row, i) => {
    const [fen, elo] = row, [firedOn, move, opponent] = [feature.fired_on, feature.top_moves, feature.opponent_elos].map((list) => list[first + i]);
    const figure = position(row, firedOn, firedOn ?? squareOf(concept, fen), [move]), press = html("button", {}, label);
    figure.lastChild.append(` v ${opponent}`, html("br", {}), press);
    figure.onclick = () => action(fen, elo, opponent, press);
    return figure;
  }));
  const marked = feature.fired_on.length ? " The square that fired is marked." : squareOf(concept, "- w") ? ` The marked square is that of ${concept}.` : "";
  return [
    heading,
    html("p", {}, `Active in ${percent(feature.density, 1)} of the positions.`),
    section("Top boards", `Activation, side to move and both ratings. The arrow is the model's top move.${marked}`, boards(feature.top, 0)),
    html("div", { class: "parts" },
      section("Best concepts", "AUC in these positions, where 0.5 is chance; and how often the concept holds.",
        pairs(feature.concepts, (auc, name) => `${auc.toFixed(2)} (${counts[name].toLocaleString("en")})`)),
      section("Promotes", "Probability owed to it, on its top boards.", pairs(feature.promotes, effect)),
      section("Suppresses", "Found by ablating it there.", pairs(feature.suppresses, effect))),
    html("div", { class: "parts" },
      section("Activations", "Where it is active.",
        bars(feature.histogram, "activation", "positions", [0, feature.top[0][2].toPrecision(3)])),
      section("Mean by level", "The same boards at each rating.",
        bars(feature.by_level, "rating", "mean activation", ["below 1100", "2000 and up"])),
      section("Squares and pieces",
        `The piece that correlates most on each square: orange with it, blue against, up to |r| = ${strongest}.`,
        company(feature.squares))),
    section("Across its range", "From strong to weak.", boards(feature.across, feature.top.length)),
  ];
}
