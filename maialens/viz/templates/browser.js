const PAGE = 100, UNIT = $("nav").dataset.unit;
const shards = new Map();
let features, perShard, nShown = PAGE, order = { key: "auc", sign: -1 };

const signed = (x, digits = 0) => (x < 0 ? "−" : "+") + percent(Math.abs(x), digits);

// The index

function matching() {
  const wanted = $("#concept").value.trim().toLowerCase().replaceAll(" ", "_");
  const least = Number($("#least").value) / 100, most = Number($("#most").value || 100) / 100;
  const direction = Number($("#rating").value);
  const rows = [];
  const has = (text) => text.toLowerCase().replaceAll(" ", "_").includes(wanted);
  features.forEach(([density, rating, concepts, name], id) => {
    const isNamed = name && has(name);
    const [concept, auc] = concepts.find(([one]) => isNamed || has(one)) ?? ["", 0];
    const rated = !direction || direction * rating >= 0.1;
    if ((concept || isNamed || !wanted) && density >= least && density <= most && rated) {
      rows.push({ id, name, concept, auc, density, rating });
    }
  });
  const { key, sign } = order;
  return rows.sort((a, b) => sign * ((a[key] > b[key]) - (a[key] < b[key])));
}

function showIndex() {
  const rows = matching();
  $("#count").textContent = `${rows.length.toLocaleString("en")} ${UNIT}s`;
  $("#more").hidden = rows.length <= nShown;
  for (const heading of document.querySelectorAll("#index th")) {
    const direction = order.sign > 0 ? "ascending" : "descending";
    heading.setAttribute("aria-sort", heading.dataset.key === order.key ? direction : "none");
  }
  $("#index tbody").replaceChildren(...rows.slice(0, nShown).map((row) =>
    html("tr", { "data-id": row.id, class: location.hash === `#${row.id}` ? "open" : "" },
      html("td", {}, html("a", { href: `#${row.id}` }, row.id)),
      html("td", { class: "text" }, row.name ? [html("b", {}, row.name), html("br", {})] : [],
        row.name && row.concept === row.name ? "" : row.concept || (row.density ? "" : "never active")),
      html("td", {}, row.concept ? row.auc.toFixed(2) : ""),
      html("td", {}, percent(row.density, 1)),
      html("td", {}, row.density ? signed(row.rating) : ""))));
}

// Pictures

function company(squares) {
  const strongest = Math.max(...squares.map(([, r]) => Math.abs(r)), 1e-9);
  return board(230, false, (index) => {
    const [piece, r] = squares[index], share = Math.abs(r) / strongest;
    return {
      piece: share >= 0.3 && piece,
      tip: `${piece}: r = ${r}`,
      fill: r > 0 ? ORANGE : BLUE,
      "fill-opacity": 0.85 * share,
      stroke: "#ddd",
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

// One feature

function section(title, note, ...content) {
  return html("section", {}, html("h3", {}, title), html("p", {}, note), ...content);
}

function pairs(rows, format) {
  return html("table", {}, rows.map(([name, value]) =>
    html("tr", {}, html("td", { class: "text" }, name), html("td", {}, format(value)))));
}

function details(id, feature) {
  const heading = html("h2", {}, `${UNIT[0].toUpperCase()}${UNIT.slice(1)} ${id}`, feature.name && `: ${feature.name}`);
  if (!feature.density) return [heading, html("p", {}, "It is active in none of these positions.")];
  const strongest = Math.max(...feature.squares.map(([, r]) => Math.abs(r)));
  const boards = (rows, first) => html("div", { class: "row boards" },
    rows.map((row, i) => position(row, feature.fired_on[first + i])));
  const effect = (x) => signed(x, 1);
  return [
    heading,
    html("p", {}, `Active in ${percent(feature.density, 1)} of the positions.`),
    section("Top boards", "Activation, side to move and its rating.", boards(feature.top, 0)),
    html("div", { class: "row" },
      section("Best concepts", "AUC in these positions.", pairs(feature.concepts, (x) => x.toFixed(2))),
      section("Promotes", "Probability owed to it, on its top boards.", pairs(feature.promotes, effect)),
      section("Suppresses", "Found by ablating it there.", pairs(feature.suppresses, effect))),
    html("div", { class: "row" },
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

function showFeature() {
  const id = /^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : -1;
  for (const row of document.querySelectorAll("#index tbody tr")) {
    row.classList.toggle("open", Number(row.dataset.id) === id);
  }
  if (!features[id]) return $("main").replaceChildren(html("p", {}, "Pick a feature."));
  const shard = Math.floor(id / perShard);
  if (!shards.has(shard)) {
    const script = html("script", { src: `features/${shard}.js` });
    script.onerror = () => $("main").replaceChildren(`features/${shard}.js is missing. Keep the folder whole.`);
    return document.head.append(script);
  }
  $("main").replaceChildren(...details(id, shards.get(shard)[id % perShard]));
  $("main").scrollTop = 0;
}

// Called by the data files

function addShard(shard, entries) {
  shards.set(shard, entries);
  showFeature();
}

function start(rows, featuresPerShard) {
  [features, perShard] = [rows, featuresPerShard];
  $("#filters").oninput = () => { nShown = PAGE; showIndex(); };
  $("#filters").onsubmit = (event) => event.preventDefault();
  $("#more").onclick = () => { nShown += PAGE; showIndex(); };
  $("#index tbody").onclick = (event) => { location.hash = event.target.closest("tr").dataset.id; };
  $("#index thead").onclick = (event) => {
    const key = event.target.closest("th").dataset.key;
    order = { key, sign: key === order.key ? -order.sign : ["id", "concept"].includes(key) ? 1 : -1 };
    showIndex();
  };
  window.onhashchange = showFeature;
  showIndex();
  if (!location.hash) location.replace(`#${matching()[0].id}`);
  showFeature();
}
