// The filters, the order and the open feature are all in the address, after its "#".

const PAGE = 100, UNIT = $("nav").dataset.unit, FILTERS = ["concept", "least", "most", "rating"];
const shards = new Map();
let index, perShard, shownCard;

function state() {
  const text = location.hash.slice(1);
  return Object.fromEntries(new URLSearchParams(/^\d+$/.test(text) ? `id=${text}` : text));
}

function addressOf(changes) {
  return `#${new URLSearchParams(Object.entries({ ...state(), ...changes }).filter(([, value]) => value !== ""))}`;
}

function matching() {
  const { concept = "", least = 0, most = 100, rating = 0, sort = "auc", sign = -1 } = state();
  return searchFeatures(index, concept)
    .filter((row) => 100 * row.density >= least - 1e-9 && 100 * row.density <= Number(most) + 1e-9 && (!Number(rating) || rating * row.rating >= 0.1))
    .sort((a, b) => sign * ((a[sort] > b[sort]) - (a[sort] < b[sort])));
}

function showIndex(rows) {
  const now = state(), { sort = "auc", sign = -1, rows: nShown = PAGE } = now;
  for (const id of FILTERS) if (document.activeElement !== $(`#${id}`)) $(`#${id}`).value = now[id] ?? "";
  $("#count").textContent = `${rows.length.toLocaleString("en")} ${UNIT}s`;
  $("#more").hidden = rows.length <= nShown;
  for (const heading of document.querySelectorAll("#index th")) {
    heading.setAttribute("aria-sort", heading.dataset.key !== sort ? "none" : sign > 0 ? "ascending" : "descending");
  }
  $("#index tbody").replaceChildren(...rows.slice(0, nShown).map((row) =>
    html("tr", { "data-id": row.id, class: now.id === `${row.id}` ? "open" : "" },
      html("td", {}, html("a", { href: addressOf({ id: row.id }) }, row.id)),
      html("td", { class: "text" }, row.name ? [html("b", {}, row.name), html("br", {})] : [],
        row.name && row.concept === row.name ? "" : row.concept || (row.density ? "" : "never active")),
      html("td", {}, row.concept ? `${row.auc.toFixed(2)} (${index.counts[row.concept].toLocaleString("en")})` : ""),
      html("td", {}, percent(row.density, 1)),
      html("td", {}, row.density ? signed(row.rating) : ""))));
}

function copyPosition(fen, elo, opponent, button) {
  copy(`ml.Positions.from_fens("${fen}", elo=${elo}, opponent_elo=${opponent})`);
  button.textContent = "Copied";
}

function showCard(rows) {
  const { id } = state(), shard = Math.floor(id / perShard), say = (text) => $("main").replaceChildren(html("p", {}, text));
  const concept = rows.find((row) => `${row.id}` === id)?.concept;
  if (shownCard === `${id} ${concept}`) return;
  shownCard = null;
  if (id === undefined) return say(`Pick a ${UNIT}.`);
  if (!/^\d+$/.test(id) || !index.rows[Number(id)]) return say(`There is no ${UNIT} ${id}. They run from 0 to ${index.rows.length - 1}.`);
  if (!shards.has(shard)) {
    const script = html("script", { src: `features/${shard}.js` });
    script.onerror = () => say(`features/${shard}.js is missing. Keep the folder whole.`);
    return document.head.append(script);
  }
  const title = `${UNIT[0].toUpperCase()}${UNIT.slice(1)} ${id}`, feature = shards.get(shard)[id % perShard];
  $("main").replaceChildren(...featureCard(title, feature, index.counts, ["Copy FEN and ratings", copyPosition], concept));
  $("main").scrollTop = 0;
  shownCard = `${id} ${concept}`;
}

function show() {
  const rows = matching();
  showIndex(rows);
  showCard(rows);
}

// Typing and sorting replace the address, so that Back goes to the feature before.
function change(changes) {
  history.replaceState(null, "", addressOf(changes));
  show();
}

// Called by the data files

function addShard(shard, entries) {
  shards.set(shard, entries);
  show();
}

function start(found, featuresPerShard) {
  [index, perShard] = [found, featuresPerShard];
  $("#filters").oninput = ({ target }) => change({ [target.id]: target.value, rows: "" });
  $("#filters").onsubmit = (event) => event.preventDefault();
  $("#more").onclick = () => change({ rows: Number(state().rows ?? PAGE) + PAGE });
  $("#index tbody").onclick = (event) => { location.hash = addressOf({ id: event.target.closest("tr").dataset.id }); };
  $("#index thead").onclick = (event) => {
    const key = event.target.closest("th").dataset.key, { sort = "auc", sign = -1 } = state();
    change({ sort: key, sign: key === sort ? -sign : ["id", "concept"].includes(key) ? 1 : -1 });
  };
  window.onhashchange = show;
  change(location.hash ? {} : { id: matching()[0].id });
  $("#index .open")?.scrollIntoView({ block: "nearest" });
}
