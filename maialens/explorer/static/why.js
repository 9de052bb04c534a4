// The Why tab, and the dialog with a move's graph.

import { SQUARES } from "../../viz/templates/diagram.js";
import { button, download, html, percent, signed, sum } from "../../viz/templates/dom.js";
import { explainedMove, isEdited } from "./asking.js";
import {
  effectCell,
  effectsTable,
  featureButton,
  hint,
  networkName,
  networksRow,
  onRequest,
  quietButton,
  row,
  whenAnswered,
} from "./controls.js";

const [N_LISTED, N_MEASURED] = [5, 2];

/** @param {Effects} effects */
const largest = (effects, n = N_LISTED) =>
  Object.entries(effects)
    .sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]))
    .slice(0, n);

/** @param {App} app @param {PartKind | "square"} kind @param {string} label */
function partLabel(app, kind, label) {
  if (kind === "feature") return featureButton(app, Number(label));
  if (kind === "head") return html("span", { class: "whole" }, `head ${label}`);
  return SQUARES.includes(label)
    ? quietButton(label, () => app.look({ square: label, tab: "square" }))
    : label;
}

/**
 * The largest estimates are measured at once, and the others when they are asked for.
 * @param {App} app @param {Question} question @param {Answers["why"]} why @param {PartKind} kind
 */
function checkedTable(app, question, why, kind) {
  const estimates = largest(why.effects[kind] ?? {}, Number.POSITIVE_INFINITY);
  const keyOf = (label = "all") => JSON.stringify([question, kind, label]);
  const isRequested = (label = "all") => app.state.requested.includes(keyOf(label));
  const request = (label = "all") => app.set({ requested: [...app.state.requested, keyOf(label)] });
  const checked = estimates.map(([label, estimate], rank) => {
    const isWanted = rank < N_MEASURED || isRequested() || isRequested(label);
    const without = isWanted
      ? app.want("without", { ...question, part: [kind, label] }).answer?.log_odds
      : undefined;
    return {
      label,
      estimate,
      without,
      value: typeof without === "number" ? why.log_odds - without : estimate,
    };
  });
  /** @param {typeof checked[0]} part @returns {[Child, number, Child]} */
  const tableRow = ({ label, estimate, without, value }) => [
    partLabel(app, kind, label),
    value,
    without === undefined
      ? quietButton(`≈ ${signed(value)}`, () => request(label), {
          class: "quiet estimate",
          title: "An estimate. Click to measure it.",
        })
      : html(
          "b",
          { class: "measured", title: `Measured. The estimate was ${signed(estimate)}.` },
          signed(value),
        ),
  ];
  // A piece that the position or the move needs cannot be removed.
  const removable = checked
    .filter(({ without }) => without !== null)
    .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const nLeft = checked.filter(({ without }) => without === undefined).length;
  return [
    effectsTable(`why-${kind}s`, removable.slice(0, N_LISTED).map(tableRow)),
    nLeft > 0 &&
      hint(
        isRequested()
          ? `${nLeft} left to measure…`
          : quietButton(`Measure all ${checked.length}`, () => request()),
      ),
  ];
}

/**
 * The parts that matter most in either of two networks, with their effects in both.
 * @param {App} app @param {PartKind} kind @param {Effects} own @param {Effects} other
 */
function pairedTable(app, kind, own, other) {
  const both = app.view.network ? [other, own] : [own, other];
  const size = (/** @type {string} */ label) => Math.max(...both.map((x) => Math.abs(x[label])));
  const labels = Object.keys(own)
    .sort((a, b) => size(b) - size(a))
    .slice(0, N_LISTED);
  const partRow = (/** @type {string} */ label) =>
    html(
      "tr",
      {},
      html("td", {}, partLabel(app, kind, label)),
      both.map((x) => effectCell(x[label], size(labels[0]))),
    );
  return html(
    "table",
    { id: `why-${kind}s`, class: "effects" },
    networksRow(app.about, [0, 1]),
    labels.map(partRow),
  );
}

/** @param {App} app @param {Question} question */
function parts(app, question) {
  const asked = app.want("why", question);
  return whenAnswered("parts", asked, (why) => {
    const column = (/** @type {PartKind} */ kind, /** @type {string} */ title) => {
      const [effects, beside] = [why.effects[kind], why.beside?.[kind]];
      if (!effects) return null;
      const table =
        why.is_estimate && asked.answer
          ? checkedTable(app, question, why, kind)
          : beside
            ? pairedTable(app, kind, effects, beside)
            : effectsTable(
                `why-${kind}s`,
                largest(effects).map(([label, x]) => [partLabel(app, kind, label), x]),
              );
      return html(
        "div",
        {},
        html(
          "h3",
          {},
          title,
          why.beside && !beside && ` of ${networkName(app.about, app.view.network)}`,
        ),
        table,
      );
    };
    return [
      why.is_estimate &&
        hint(
          "In a network this large, ≈ marks an estimate from gradients, which can be far off. Bold numbers are measured. Click an estimate to measure it.",
        ),
      html(
        "div",
        { class: why.beside ? null : "columns" },
        column("piece", "Pieces"),
        column("head", "Heads"),
      ),
      column("feature", "Features"),
    ];
  });
}

/** @param {App} app @param {Answers["rating"]} answer */
function ratingSplit(app, answer) {
  const { elos, probs, total } = answer;
  const table = (/** @type {"head" | "square"} */ kind) => {
    const shown = largest(answer[kind], N_LISTED - 1);
    /** @type {[Child, number][]} */
    const rows = shown.map(([label, x]) => [partLabel(app, kind, label), x]);
    return effectsTable(`rating-${kind}s`, [
      ...rows,
      ["the rest", total - sum(shown.map(([, x]) => x))],
    ]);
  };
  return [
    hint(
      `From ${elos[0]} to ${elos[1]}, its probability goes from ${percent(probs[0], 1)} to ${percent(probs[1], 1)}. That is ${signed(total)} in log-odds, to which each list adds up.`,
    ),
    html("div", { class: "columns" }, table("head"), table("square")),
  ];
}

/** @param {App} app */
export function whyPanel(app) {
  const explained = explainedMove(app);
  if (!explained) return null;
  const { san, question } = explained;
  return [
    html(
      "div",
      { class: "row spread" },
      html("h2", {}, `Why ${san}?`),
      app.network.n_layers > 0 && button("Open its graph", app.openGraph),
    ),
    hint(
      "What each part adds to the move's log-odds, found by removing it. Orange speaks for the move, and blue against.",
      app.network.n_layers > 0 && " A head is named layer.head.",
    ),
    isEdited(app) &&
      html(
        "p",
        { class: "message" },
        "This is the unedited model. Your edits are not in these numbers.",
      ),
    parts(app, question),
    app.network.takes_ratings && [
      html("h3", {}, "What the rating changes"),
      onRequest(app, "Split the rating's effect", question, () =>
        whenAnswered("rating", app.want("rating", question), (answer) => ratingSplit(app, answer)),
      ),
    ],
  ];
}

/** @param {App} app */
export function graphDialog(app) {
  const explained = explainedMove(app);
  const { answer, error } = explained ? app.want("graph", explained.question) : {};
  return html(
    "dialog",
    { "aria-label": "Attribution graph", onclose: () => app.set({ isGraphOpen: false }) },
    row(
      button("Close", (/** @type {any} */ event) => event.target.closest("dialog").close()),
      answer && [
        button("Save the page", () => download("graph.html", answer.html)),
        button("Save as JSON", () => download("graph.json", answer.json)),
      ],
      isEdited(app) &&
        html(
          "span",
          { class: "message" },
          "This is the unedited model. Your edits are not in this graph.",
        ),
    ),
    answer
      ? html("iframe", {
          id: "graph",
          name: app.view.flipped ? "from-black" : "from-white",
          title: "Attribution graph",
          sandbox: "allow-scripts allow-downloads",
          srcdoc: answer.html,
        })
      : hint(error ?? "Tracing the graph…"),
  );
}
