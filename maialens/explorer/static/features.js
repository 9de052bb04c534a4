// The Features tab: the active features, the search, and one feature's card.

import { featureCard } from "../../viz/templates/card.js";
import {
  board,
  isBlacksTurn,
  ORANGE,
  piecesOf,
  SQUARES,
  woodOf,
} from "../../viz/templates/diagram.js";
import { breakable, button, count, html, range } from "../../viz/templates/dom.js";
import { evidence, searchFeatures } from "../../viz/templates/search.js";
import {
  isEdited,
  peakOf,
  wantActivation,
  wantActive,
  wantBoard,
  wantCard,
  wantNames,
} from "./asking.js";
import {
  barCell,
  featureButton,
  hint,
  networkName,
  networksRow,
  quietButton,
  row,
  whenAnswered,
} from "./controls.js";
import { onLine, STARTING_FEN } from "./lines.js";

const N_FOUND = 40;
const SEARCHING =
  "Finding each feature's concepts and top boards. This is done once, and can take minutes. Everything else works meanwhile.";

/** @param {App} app */
const wantIndex = (app) => app.want("index", { view: { network: app.view.network } });

/** It has a column for each network that has its features. @param {App} app @param {number[]} networks @param {ActiveFeature[]} rows */
function featureTable(app, networks, rows) {
  const { about, view } = app;
  const reach = Math.max(...rows.flatMap(({ values }) => values));
  const owner = networks.includes(view.network) ? view.network : networks[0];
  return html(
    "table",
    { class: "features" },
    about.networks.length > 1 && networksRow(about, networks, view.edits),
    rows.map(({ feature, square, values }) =>
      html(
        "tr",
        {},
        html(
          "td",
          {},
          square && html("span", { class: "place" }, square),
          featureButton(app, feature, owner),
        ),
        values.map((x, i) => barCell(networks[i] ? "purple" : "blue", x / reach, x.toFixed(2))),
      ),
    ),
  );
}

/** @param {App} app @param {FeatureTable[]} tables */
export const strongestFeatures = (app, tables) => [
  tables.length > 1 &&
    hint("These SAEs were not trained together, so the same number is another feature in each."),
  tables.map(({ networks, strongest }) => featureTable(app, networks, strongest)),
];

/** For two networks that share their features. @param {App} app */
export const differingFeatures = (app) => [
  html("h3", {}, "The features that differ most"),
  whenAnswered("differing", wantActive(app), ({ features: [{ networks, differing }] }) =>
    differing.length ? featureTable(app, networks, differing) : hint("None differs here."),
  ),
];

/** @param {App} app */
function overview(app) {
  const typed = wantNames(app).answer?.typed ?? [];
  return [
    html("h3", {}, "The strongest in this position", isEdited(app) && ", with the edits"),
    whenAnswered("active", wantActive(app), ({ features }) => strongestFeatures(app, features)),
    html("h3", {}, "Named by you"),
    typed.length
      ? html(
          "div",
          { id: "named" },
          typed.map((feature) => html("div", {}, featureButton(app, feature))),
        )
      : hint("Open a feature to name it."),
  ];
}

/** Names and numbers are found at once, and concepts when the index has come. @param {App} app @param {number} size */
function searchResults(app, size) {
  const [{ answer: index, error }, names] = [wantIndex(app), wantNames(app).answer?.names ?? {}];
  /** @type {FeatureIndex["rows"]} */
  const rows = range(size).map((id) => {
    const [density, rating, concepts] = index?.rows[id] ?? [0, 0, []];
    return [density, rating, concepts, names[id] ?? ""];
  });
  const found = searchFeatures({ rows, counts: {} }, app.view.search).sort(
    (a, b) => Number(b.isNamed) - Number(a.isNamed) || b.auc - a.auc,
  );
  const key = `all of ${app.view.search}`;
  const shown = app.state.requested.includes(key) ? found : found.slice(0, N_FOUND);
  const result = (/** @type {FeatureRow} */ { id, concept, auc }) =>
    html(
      "tr",
      {},
      html("td", {}, featureButton(app, id)),
      html("td", {}, breakable(concept)),
      html("td", {}, concept && index && evidence(auc, index.counts[concept])),
    );
  return [
    hint(
      error ??
        (index
          ? `${count(found.length)} found, in ${index.searched}. Squares are named from the mover's side.`
          : SEARCHING),
    ),
    index &&
      !found.length &&
      hint(
        "A concept is found only if it has enough examples there, and some feature detects it. Try fewer words, or more games.",
      ),
    found.length > 0 &&
      html(
        "table",
        { id: "found" },
        html(
          "tr",
          {},
          ["feature", "concept", "AUC (examples)"].map((title) => html("th", {}, title)),
        ),
        shown.map(result),
      ),
    shown.length < found.length &&
      button("Show all", () => app.set({ requested: [...app.state.requested, key] })),
  ];
}

/** Put one of a card's positions on the board, with its history. @param {App} app @param {CardPosition} position */
async function load(app, { fen, withHistory, elo, opponentElo }) {
  const reply = await app.host.ask("read", { text: withHistory });
  if (reply.error !== undefined) return app.set({ message: { text: reply.error, isError: true } });
  const [white_elo, black_elo] = isBlacksTurn(fen) ? [opponentElo, elo] : [elo, opponentElo];
  const line = /** @type {Line} */ (reply.line);
  const title = `A position from the card of feature ${app.view.feature}`;
  app.change({
    ...onLine(app.view, line, line.moves.length, title),
    white_elo,
    black_elo,
    square: null,
    opponent: null,
  });
}

/** @param {App} app @param {number} feature @param {string} text */
async function rename(app, feature, text) {
  const reply = await app.host.ask("rename", {
    view: { network: app.view.network },
    feature,
    text,
  });
  const message = reply.error === undefined ? `The name is kept in ${reply.kept_in}.` : reply.error;
  app.set({
    namesVersion: app.state.namesVersion + 1,
    message: { text: message, isError: Boolean(reply.error) },
  });
}

/** Give a feature a slider under Edits, unless it has one. @param {App} app @param {number} feature @param {string | null} square @param {number} peak */
function steer(app, feature, square, peak) {
  const { edits, network } = app.view;
  const isThere = edits.some(
    (edit) =>
      "feature" in edit &&
      edit.feature === feature &&
      edit.square === square &&
      edit.network === network,
  );
  // An amount that is added on every square goes much further than on one.
  const isEverywhere = app.network.sae?.on_squares && !square;
  const amount = Number((isEverywhere ? peak / 3 : peak).toPrecision(2));
  app.change({
    tab: "edits",
    edits: isThere ? edits : [...edits, { feature, amount, square, off: false, network }],
  });
}

/** The position, with a feature's value on each square. @param {App} app @param {number[]} values @param {number} reach */
function firingBoard(app, values, reach) {
  const pieces = piecesOf(wantBoard(app).last?.fen ?? STARTING_FEN);
  return board("100%", app.view.flipped, (i) => ({
    piece: pieces[i],
    tip: `${SQUARES[i]}: ${values[i].toFixed(2)}`,
    fill: `color-mix(in srgb, ${ORANGE} ${(100 * values[i]) / reach}%, color-mix(in srgb, ${woodOf(i)}, white))`,
  }));
}

/** A feature in the position on the board, in each network that has it. @param {App} app @param {Answers["activation"]} answer */
function valuesHere(app, { values }) {
  const each = Object.entries(values);
  const reach = Math.max(...Object.values(values).flat(), 1e-9);
  const figure = (/** @type {[string, number[]]} */ [network, own]) => {
    const most = Math.max(...own);
    const where = own.length > 1 && most > 0 ? ` on ${SQUARES[own.indexOf(most)]}` : "";
    return html(
      "div",
      {},
      html(
        "p",
        {},
        each.length > 1 && html("div", { class: "hint" }, networkName(app.about, Number(network))),
        most.toFixed(2) + where,
      ),
      own.length > 1 && firingBoard(app, own, reach),
    );
  };
  return html("div", { class: "columns" }, each.map(figure));
}

/** @param {App} app @param {number} feature */
function onePanel(app, feature) {
  const { network, square } = app.view;
  const name = wantNames(app).last?.names[feature] ?? "";
  const [index, card] = [wantIndex(app), wantCard(app, feature)];
  const peak = peakOf(app, feature);
  const onchange = (/** @type {any} */ event) => rename(app, feature, event.target.value);
  const loadButton = (/** @type {CardPosition} */ position) =>
    quietButton("Load", () => load(app, position), { "aria-label": "Load this position" });
  return [
    html("h2", {}, `Feature ${feature}`, name && breakable(`: ${name}`)),
    row(
      html("input", {
        "aria-label": "Name of this feature",
        placeholder: "Name it",
        value: name,
        maxlength: 200,
        onchange,
      }),
      button("Steer", () => steer(app, feature, null, peak)),
      app.network.sae?.on_squares &&
        square &&
        button(`Steer on ${square}`, () => steer(app, feature, square, peak)),
    ),
    html("h3", {}, "In this position, unedited"),
    whenAnswered("here", wantActivation(app, feature), (answer) => valuesHere(app, answer)),
    html(
      "h3",
      {},
      "In other positions",
      app.about.networks.length > 1 && `, in ${networkName(app.about, network)}`,
    ),
    index.answer && card.answer
      ? [
          hint(`From ${index.answer.searched}.`),
          featureCard(card.answer, index.answer.counts, loadButton),
        ]
      : hint(index.error ?? card.error ?? (index.answer ? "Working…" : SEARCHING)),
  ];
}

/** @param {App} app */
export function featuresPanel(app) {
  const [{ feature, search }, { sae, name }] = [app.view, app.network];
  if (!sae) return hint(`${name} has no SAE here. Start the explorer with one to see features.`);
  if (feature !== null) {
    return html(
      "div",
      { id: `feature-${feature}` },
      quietButton("← All features", () => app.look({ feature: null })),
      feature < sae.size
        ? onePanel(app, feature)
        : hint(`There is no feature ${feature}. They run from 0 to ${sae.size - 1}.`),
    );
  }
  const oninput = (/** @type {any} */ event) => app.look({ search: event.target.value });
  return [
    html("input", {
      id: "search",
      type: "search",
      value: search,
      maxlength: 200,
      oninput,
      "aria-label": "Search features",
      placeholder: "Name, number or concept",
    }),
    search.trim() ? searchResults(app, sae.size) : overview(app),
  ];
}
