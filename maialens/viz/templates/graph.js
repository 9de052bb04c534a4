const graph = JSON.parse($("#graph").textContent);
const nodes = new Map(graph.nodes.map((node) => [node.id, node]));
const byInfluence = graph.nodes.filter((node) => node.kind !== "logit").sort((a, b) => b.influence - a.influence);
const [BOX, GAP, HEIGHT, ROW, MARGIN] = [116, 8, 56, 112, 62];
const { first, n_positions: nPositions } = graph.about;
let open = "logit";

const number = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(2);
const pieceOn = (name) => piecesOf(first.fen)[SQUARES.indexOf(name)]?.trim();

function labelOf(node) {
  if (node.kind === "logit") return [nPositions > 1 ? "the move" : first.san.join(" over "), number(node.activation)];
  if (node.kind === "rating") return [`${node.place}'s rating`, ""];
  if (node.kind === "error") return [node.place, "error"];
  if (node.kind === "feature") return [`${node.place} · ${node.feature}`, node.name.replaceAll("_", " ")];
  const piece = nPositions === 1 && pieceOn(node.place);
  return [node.place, piece ? `${colourOf(piece)} ${PIECES[piece.toLowerCase()]}` : "square"];
}

function titleOf(node) {
  const [head, rest] = labelOf(node);
  if (node.kind === "feature") return `Layer ${node.layer}, feature ${node.feature} on ${nPositions > 1 ? `“${node.place}”` : node.place}${rest && `: ${rest}`}`;
  if (node.kind === "error") return `Layer ${node.layer}, error on ${node.place}`;
  if (node.kind === "input" && nPositions > 1) return `The input on “${node.place}”`;
  return node.kind === "logit" ? `The logit difference: ${head}` : [head, rest].filter(Boolean).join(", ");
}

function mainHead(edge) {
  const heads = Object.entries(edge.heads).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  const through = heads.reduce((sum, [, weight]) => sum + weight, 0);
  return Math.abs(through) > Math.abs(edge.weight - through) ? heads[0][0] : null;
}

// The picture

function placed(shown) {
  const layers = [...new Set(shown.map((node) => node.layer))].sort((a, b) => b - a);
  const rows = layers.map((layer) => shown.filter((node) => node.layer === layer));
  const width = Math.max(...rows.map((row) => row.length), 5) * (BOX + GAP), at = new Map();
  // Nodes of one square stay together, in one order in every row.
  const places = [...new Set(shown.map((node) => node.place))];
  rows.forEach((row, y) => row
    .sort((a, b) => places.indexOf(a.place) - places.indexOf(b.place))
    .forEach((node, x) => at.set(node.id, [MARGIN + (x + 0.5) * width / row.length, 12 + y * ROW])));
  return { at, rows, width: width + MARGIN + GAP };
}

function lines(text) {
  const found = [""];
  for (const word of text.split(" ")) {
    if (found.at(-1) && (found.at(-1) + word).length > 19) found.push("");
    found[found.length - 1] += `${word} `;
  }
  return found.slice(0, 3).map((line, i) => line.trim().slice(0, 21) + (i === 2 && found.length > 3 ? "…" : ""));
}

function box(node, [x, y]) {
  const [head, rest] = labelOf(node), fill = { logit: "#ffe9d6", feature: "#eef5fa", error: "white" }[node.kind];
  const text = (line, dy, style) => svg("text", { x, y: y + dy, "text-anchor": "middle", style }, line);
  const drawn = svg("g", { class: `node${node.id === open ? " open" : ""}`, tabindex: 0, role: "button", "data-id": node.id },
    svg("title", {}, titleOf(node)),
    svg("rect", { x: x - BOX / 2, y, width: BOX, height: HEIGHT, rx: 6, fill: fill ?? "#f4e9d6", stroke: "#888",
      "stroke-dasharray": node.kind === "error" ? "2 3" : "none" }),
    text(head, 14, "font-weight: 600"), lines(rest).map((line, i) => text(line, 27 + 12 * i, "font-size: 10.5px")));
  drawn.onclick = () => pick(node.id);
  drawn.onkeydown = (event) => event.key === "Enter" && pick(node.id);
  return drawn;
}

function draw() {
  const count = Number($("#shown").value), shown = [nodes.get("logit"), ...byInfluence.slice(0, count)];
  const { at, rows, width } = placed(shown), height = (rows.length - 1) * ROW + HEIGHT + 24;
  const edges = graph.edges.filter((edge) => at.has(edge.source) && at.has(edge.target));
  const strongest = Math.max(...edges.map((edge) => edge.influence));
  const curve = (edge) => {
    const [[x0, y0], [x1, y1]] = [at.get(edge.source), at.get(edge.target)], share = edge.influence / strongest;
    const isFaint = open !== "logit" && ![edge.source, edge.target].includes(open), middle = (y0 + y1 + HEIGHT) / 2;
    return svg("path", { d: `M${x0} ${y0} C${x0} ${middle} ${x1} ${middle} ${x1} ${y1 + HEIGHT}`, fill: "none",
      stroke: edge.weight > 0 ? ORANGE : BLUE, "stroke-width": 0.6 + 7 * share, opacity: isFaint ? 0.07 : 0.25 + 0.65 * Math.sqrt(share),
      "stroke-dasharray": mainHead(edge) ? "7 3" : "none" }, svg("title", {}, number(edge.weight)));
  };
  const rowName = ([node]) => (node.kind === "logit" ? "output" : node.layer < 0 ? "input" : `layer ${node.layer}`);
  $("#picture").replaceChildren(svg("svg", { viewBox: `0 0 ${width} ${height}`, style: `width: 100%; min-width: ${0.8 * width}px; max-width: ${1.3 * width}px` },
    rows.map((row, y) => svg("text", { x: 10, y: 40 + y * ROW }, rowName(row))),
    edges.map(curve), shown.map((node) => box(node, at.get(node.id)))));
  $("output").textContent = `the ${count} most influential of ${byInfluence.length}`;
}

// The open node

function strongestEdges(title, end, other) {
  const edges = graph.edges.filter((edge) => edge[end] === open).sort((a, b) => b.influence - a.influence).slice(0, 6);
  const row = (edge) => {
    const link = html("button", {}, titleOf(nodes.get(edge[other]))), head = mainHead(edge);
    link.onclick = () => pick(edge[other]);
    const interval = edge.low === null ? "" : ` (${number(edge.low)} to ${number(edge.high)})`;
    return html("tr", {}, html("td", {}, link), html("td", {}, number(edge.weight) + interval), html("td", {}, head ? `head ${head}` : "direct"));
  };
  return edges.length ? [html("h3", {}, title), html("table", {}, edges.map(row))] : [];
}

function describe() {
  const node = nodes.get(open), own = diagram(first.fen, 210, SQUARES.includes(node.place) && node.place, first.moves);
  const caption = nPositions > 1 ? `The first of the ${nPositions} positions.` : `The position, at a rating of ${first.elo}.`;
  $("aside").replaceChildren(html("h2", {}, titleOf(node)),
    html("p", {}, node.kind === "logit" ? "" : `${percent(node.influence, 1)} of the influence on the logit passes through it.`),
    html("figure", {}, own, html("figcaption", {}, caption)),
    ...strongestEdges("What drives it", "target", "source"), ...strongestEdges("What it drives", "source", "target"),
    ...(node.examples.length ? [html("h3", {}, "Where it fires most"),
      html("div", { class: "row" }, node.examples.map(([fen, elo, value, square]) => position([fen, elo, value], square)))] : []));
}

function pick(id) {
  open = id;
  const rank = byInfluence.indexOf(nodes.get(id));
  if (rank >= Number($("#shown").value)) $("#shown").value = rank + 1;
  draw();
  describe();
  $(".node.open").focus({ preventScroll: true });
}

const { replacement, traced } = graph.scores, name = graph.about.model.name;
$("#scores").textContent = `${percent(traced)} of the influence was followed to its end` +
  (replacement === null ? "." : `, and ${percent(replacement)} of that ends at the input rather than at an error.`) +
  " Attention is frozen, so the graph does not say why a head looks where it does." +
  (["mini", "maia3-mini"].includes(name) ? ` ${name} is a stand-in, so this is not a finding on a released network.` : "");
Object.assign($("#shown"), { max: byInfluence.length, value: Math.min(20, byInfluence.length), oninput: draw });
draw();
describe();
