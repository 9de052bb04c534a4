// Each of these turns an answer into elements. `app` has the view, and `set` to change it.

const LINES = ["#3d9bd6", "#e0731d", "#1fa87f", "#cc79a7", "#a08c00"];
const withSign = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(2);
const hint = (...text) => html("p", { class: "hint" }, ...text);

function button(label, onclick, attributes = {}) {
  return Object.assign(html("button", attributes, label), { onclick });
}

function moveList(app, { moves, legal, win, over, in_opening: inOpening, fen }) {
  if (over) return [html("p", {}, `${over} Step back, or set up another position.`)];
  const kinds = Object.keys(win), side = fen.split(" ")[1] === "w" ? "White" : "Black";
  const share = (p, kind) => html("td", { class: `share ${kind}`, style: `--share: ${100 * p}%` }, percent(p, 1));
  const row = (move) => html("tr", { "data-move": move.uci },
    html("td", {}, button(legal[move.uci], () => app.set({ move: move.uci, tab: "why" }),
      { title: "Explain this move", "aria-pressed": move.uci === app.view.move })),
    kinds.map((kind) => share(move[kind], kind)),
    html("td", {}, button("Play", () => app.play(move.uci), { class: "quiet", "aria-label": `Play ${legal[move.uci]}` })));
  return [
    html("table", {},
      html("tr", {}, html("th", {}, `${side}'s move`), kinds.map((kind) => html("th", {}, kinds[1] ? { plain: "unedited", steered: "edited" }[kind] : "probability")), html("th", {})),
      moves.map(row),
      html("tr", { id: "win", title: "The value head's expected score for the side to move: a draw counts as half a win." },
        html("td", {}, "Win chance"), kinds.map((kind) => html("td", {}, percent(win[kind], 1))))),
    inOpening ? hint("This model never saw the first five moves of a game, so its answer here means little.") : [],
  ].flat();
}

function ratingCurves(app, { elos, curves, top, both, plays_like: like }) {
  const highest = Math.max(...Object.values(curves).flat()), [first, last] = [elos[0], elos.at(-1)];
  const x = (elo) => 34 + 216 * (Math.min(last, Math.max(first, elo)) - first) / (last - first), y = (p) => 118 - 108 * p / highest;
  const changes = top.flatMap((move, i) => (i && move !== top[i - 1] ? [[elos[i], move]] : []));
  const rule = (elo, look) => svg("path", { d: `M${x(elo)} 6 V118`, stroke: "currentColor", ...look });
  let above = 128;
  const lines = Object.entries(curves).sort().map(([move, probs], i) => [move, probs, LINES[i]]).sort((a, b) => a[1].at(-1) - b[1].at(-1));
  return [
    svg("svg", { viewBox: "0 0 300 146", role: "img", "aria-label": "Each move's probability by rating" },
      svg("path", { d: "M34 6 V118 H250", stroke: "currentColor", fill: "none", opacity: 0.5 }),
      [0, highest].map((p) => svg("text", { x: 30, y: y(p) + 4, "text-anchor": "end" }, percent(p))),
      [first, 1500, last].map((elo) => svg("text", { x: x(elo), y: 131, "text-anchor": "middle" }, elo)),
      svg("text", { x: 142, y: 144, "text-anchor": "middle" }, both ? "rating of both players" : "the mover's rating"),
      changes.map(([elo]) => rule(elo - 50, { "stroke-dasharray": "2 3" })), rule(app.moverElo(), { opacity: 0.18, "stroke-width": 6 }),
      lines.map(([move, probs, colour]) => svg("g", {},
        svg("polyline", { points: probs.map((p, i) => `${x(elos[i])},${y(p)}`).join(" "), stroke: colour, fill: "none", "stroke-width": 2 }),
        svg("text", { x: 254, y: (above = Math.min(y(probs.at(-1)) + 4, above - 10)), style: `fill: ${colour}; font-weight: 600` }, move)))),
    html("p", { id: "changes" }, changes.length
      ? `The top move is ${top[0]}, then ${changes.map(([elo, move]) => `${move} from ${elo}`).join(", then ")}.`
      : `The top move is ${top[0]} at every rating.`),
    like ? html("p", { id: "like" }, like.kl <= like.before ? `With the edits it plays most like ${like.elo} here`
      : `The edits make it different, and not more like any rating. The nearest is ${like.elo}`,
      html("span", { class: "hint", title: "The KL divergence between the two lists of probabilities. 0 means the same." },
        ` (distance ${like.kl.toFixed(3)}, from ${like.before.toFixed(3)}).`)) : [],
  ].flat();
}

// Rows of a label and a signed bar, the largest first.
function effects(id, rows, n = 5) {
  const largest = rows.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, n), reach = Math.abs(largest[0]?.[1]) || 1;
  return html("table", { id, class: "effects" }, largest.map(([label, value]) => html("tr", {}, html("td", {}, label),
    html("td", { class: `share ${value > 0 ? "steered" : "plain"}`, style: `--share: ${100 * Math.abs(value) / reach}%` }, withSign(value)))));
}

function featureButton(app, { id, name }) {
  return button(name ? `${id} ${name}` : `feature ${id}`, () => app.set({ feature: id, tab: "features" }), { class: "quiet" });
}

function whyPanel(app, { san, squares, heads, features, rating }) {
  const square = (name) => (SQUARES.includes(name) ? button(name, () => app.set({ square: name, tab: "square" }), { class: "quiet" }) : name);
  const list = (id, cells, label) => effects(id, Object.entries(cells).map(([name, value]) => [label(name), value]));
  const headOf = (name) => (name === "other" ? "no head" : `head ${name}`);
  const column = (title, ...content) => html("div", {}, html("h3", {}, title), ...content);
  return [
    html("h2", {}, `Why ${san}?`),
    hint("What each part adds to the move's log-odds in the unedited model, found by removing it. Orange speaks for the move, and blue against. A head is named layer.head."),
    html("div", { class: "columns" }, column("Pieces", list("why-squares", squares, square)), heads ? column("Heads", list("why-heads", heads, headOf)) : []),
    features ? column("Features", effects("why-features", features.map((one) => [featureButton(app, one), one.value]))) : [],
    rating ? [html("h3", {}, "What the rating changes"),
      hint(`From 1000 to 2000, the move's logit changes by ${withSign(rating.total)} against the other moves. That splits exactly by head, and again by square.`),
      html("div", { class: "columns" }, list("rating-heads", rating.head, headOf), list("rating-squares", rating.square, square))] : [],
    app.about.n_layers ? html("p", {}, button("Open its graph", app.openGraph)) : [],
  ].flat();
}

function squarePanel(app, { features, hook, units, attention }) {
  const { square, flipped } = app.view;
  if (!square) return [hint("Click a square to see what fires on it.")];
  const small = (weights, layer, head) => {
    const most = Math.max(...weights), drawn = svg("svg", { viewBox: "0 0 360 360" }, weights.map((weight, index) => {
      const [x, y] = corner(index, flipped);
      return svg("rect", { x, y, width: 45, height: 45, fill: SQUARES[index] === square ? "currentColor" : ORANGE, opacity: SQUARES[index] === square ? 1 : weight / most });
    }));
    return button([drawn, `${layer}.${head}`], () => app.heat(Object.fromEntries(weights.map((weight, i) => [SQUARES[i], weight]))),
      { class: "map", title: `Show head ${layer}.${head} on the board. Its largest weight is ${percent(most)}, on ${SQUARES[weights.indexOf(most)]}.` });
  };
  return [
    html("h2", {}, `On ${square}`),
    features ? [hint("The features that are strongest on this square."), effects("on-square", features.map((one) => [featureButton(app, one), one.value]), 8)]
      : [hint(`The strongest channels of ${hook} on this square. For features here, give an SAE that reads each square.`),
        effects("on-square", Object.entries(units).map(([unit, value]) => [`channel ${unit}`, value]), 8)],
    attention ? [html("h3", {}, "Where each head looks from here"), hint("A row for each layer. Pick a head to see it on the board."),
      attention.map((heads, layer) => html("div", { class: "row" }, heads.map((weights, head) => small(weights, layer, head))))] : [],
  ].flat(2);
}

function featureList(app, { features }) {
  return [hint("The strongest in this position:"), effects("active", features.map((one) => [featureButton(app, one), one.value]), 8)];
}

function searchResults(app, index) {
  const rows = searchFeatures(index, app.view.search).sort((a, b) => b.auc - a.auc).slice(0, 12);
  return [rows.length ? html("table", { id: "found" }, rows.map((row) => html("tr", {}, html("td", {}, featureButton(app, row)),
    html("td", {}, row.concept), html("td", { title: "AUC: 0.5 is chance, and 1 is perfect." }, row.concept && row.auc.toFixed(2)))))
    : hint("No feature has that name, number or concept.")];
}

function featurePanel(app, { summary, counts }) {
  const { feature, square } = app.view, name = html("input", { "aria-label": "Name of this feature", placeholder: "Name it", value: summary.name, maxlength: 200 });
  name.onchange = () => app.rename(feature, name.value);
  const steer = (where) => () => app.set({ tab: "edits", edits: [...app.view.edits, { feature, amount: Number((app.about.feature_scale / 3).toPrecision(2)), square: where }] });
  const load = (fen, elo, opponent) => {
    const [white, black] = fen.split(" ")[1] === "w" ? [elo, opponent] : [opponent, elo];
    app.setUp({ fen, moves: [], ply: 0, title: "", white_elo: white, black_elo: black });
  };
  return [
    html("div", { class: "row" }, button("Back", () => app.set({ feature: null })), name, button("Steer", steer(null)),
      app.about.sae_on_squares && square ? button(`Steer on ${square}`, steer(square)) : []),
    ...featureCard(`Feature ${feature}`, summary, counts, ["Load this position", load]),
  ];
}

function editsPanel(app) {
  const { n_layers: nLayers, n_heads: nHeads, feature_scale: scale, sae } = app.about;
  const without = (index) => app.view.edits.filter((_, i) => i !== index);
  const slider = (edit, index) => {
    const reach = Math.max(scale, Math.abs(edit.amount)), label = `Feature ${edit.feature}${edit.square ? ` on ${edit.square}` : ""}`;
    const range = html("input", { type: "range", min: -reach, max: reach, step: "any", value: edit.amount, "aria-label": label });
    const shown = html("output", {}, withSign(edit.amount));
    range.oninput = () => {
      const amount = Number(Number(range.value).toFixed(2));
      shown.textContent = withSign(amount);
      app.set({ edits: app.view.edits.with(index, { ...edit, amount }) }, { keepPanel: true });
    };
    return html("div", { class: "slider" }, label, range, shown, button("Remove", () => app.set({ edits: without(index) }), { class: "quiet" }));
  };
  const toggle = (layer, head) => {
    const index = app.view.edits.findIndex((edit) => edit.layer === layer && edit.head === head);
    return button(`${layer}.${head}`, () => app.set({ edits: index < 0 ? [...app.view.edits, { layer, head }] : without(index) }),
      { class: "head", "aria-pressed": index >= 0, "aria-label": `Switch off head ${layer}.${head}` });
  };
  const count = (n) => [...Array(n).keys()];
  return [
    html("h2", {}, "Edit the model"), hint("Edits act together. The list of moves shows the edited model beside the unedited one."),
    sae ? [html("h3", {}, "Add to a feature"), hint("Open a feature, and press Steer to get its slider here."),
      app.view.edits.flatMap((edit, index) => ("feature" in edit ? [slider(edit, index)] : []))] : [],
    nLayers ? [html("h3", {}, "Switch heads off"), count(nLayers).map((layer) => html("div", { class: "row" }, count(nHeads).map((head) => toggle(layer, head))))] : [],
    html("p", {}, button("Remove all edits", () => app.set({ edits: [] }))),
  ].flat(2);
}

function sharePanel(app) {
  const field = (id, title, text, rows) => [html("h3", {}, title, " ", button("Copy", () => copy(text), { class: "quiet", "aria-label": `Copy ${title}` })),
    html("textarea", { id, readonly: "", rows, "aria-label": title, spellcheck: false }, text)];
  const save = () => html("a", { download: "board.svg", href: URL.createObjectURL(new Blob([app.board.asFile()], { type: "image/svg+xml" })) }).click();
  return [
    html("h2", {}, "Keep this"), ...field("link", "Link", app.address(), 2),
    hint("It restores the whole view. In another run of the explorer, paste it into the box under the board."),
    ...field("code", "Python", app.position?.code ?? "", 13), html("p", {}, button("Save the board as SVG", save)),
  ];
}
