// Small parts that several components use.

import { breakable, button, html, range, signed } from "../../viz/templates/dom.js";
import { wantNames } from "./asking.js";

const MOST_HEADS = 64;

/** @param {Child[]} text */
export const hint = (...text) => html("p", { class: "hint" }, text);

/** @param {Child[]} children */
export const row = (...children) => html("div", { class: "row" }, children);

/** @param {Child} label @param {() => unknown} act @param {Attributes} attributes */
export const quietButton = (label, act, attributes = {}) =>
  button(label, act, { class: "quiet", ...attributes });

/** @param {string} label @param {boolean} checked @param {(checked: boolean) => void} act @param {Attributes} attributes */
export function checkbox(label, checked, act, attributes = {}) {
  const onchange = (/** @type {any} */ event) => act(event.target.checked);
  return html(
    "label",
    {},
    html("input", { type: "checkbox", checked, onchange, ...attributes }),
    label,
  );
}

/**
 * @param {string} label @param {[string | number, string][]} options @param {string | number} value
 * @param {(value: string) => void} act
 */
export function select(label, options, value, act) {
  const onchange = (/** @type {any} */ event) => act(event.target.value);
  const choices = options.map(([own, text]) =>
    html("option", { value: own, selected: own === value }, text),
  );
  return html(
    "label",
    { class: "select" },
    label,
    html("select", { value, onchange, "aria-label": label }, choices),
  );
}

/**
 * A row of heads for each layer or, if they are too many, for one layer that can be picked.
 * @param {App} app @param {(layer: number, head: number) => Child} draw
 */
export function headRows(app, draw) {
  const { n_layers, n_heads } = app.network;
  const rowOf = (/** @type {number} */ layer) =>
    row(range(n_heads).map((head) => draw(layer, head)));
  if (n_layers * n_heads <= MOST_HEADS) return range(n_layers).map(rowOf);
  const picked = Math.min(app.state.layer, n_layers - 1);
  const pick = (/** @type {string} */ layer) => app.set({ layer: Number(layer) });
  return [
    row(
      select(
        "Layer",
        range(n_layers).map((i) => [i, `${i}`]),
        picked,
        pick,
      ),
    ),
    rowOf(picked),
  ];
}

/** A number that can be typed. @param {string} label @param {number} value @param {(value: number) => void} act @param {Attributes} limits */
export function numberField(label, value, act, limits) {
  const onchange = (/** @type {any} */ { target }) => {
    if (target.validity.valid) act(Number(target.value));
    // Reporting takes the focus, which must not be pulled back from elsewhere.
    else if (target.matches(":focus")) target.reportValidity();
  };
  // A refused number gives way to the one that is in use.
  const onblur = (/** @type {any} */ { target }) => {
    if (!target.validity.valid) target.value = value;
  };
  return html("input", {
    type: "number",
    required: true,
    value,
    onchange,
    onblur,
    "aria-label": label,
    ...limits,
  });
}

/** A cell with a bar behind its text. @param {string} kind @param {number} share @param {Child} text */
export const barCell = (kind, share, text) =>
  html("td", { class: `share ${kind}`, style: `--share: ${100 * share}%` }, text);

/** A cell with a signed bar. @param {number} value @param {number} reach @param {Child} text */
export const effectCell = (value, reach, text = signed(value)) =>
  barCell(value > 0 ? "orange" : "blue", Math.abs(value) / reach, text);

/**
 * The heading of a table with a column for each of some networks.
 * @param {About} about @param {number[]} networks @param {View["edits"]} edits Those that are in its numbers.
 */
export function networksRow(about, networks, edits = []) {
  const heading = (/** @type {number} */ i) =>
    html("th", {}, networkName(about, i), edits.some(({ network }) => network === i) && ", edited");
  return html("tr", {}, html("th", {}), networks.map(heading));
}

/** Rows of a label and a signed bar. @param {string} id @param {[Child, number, Child?][]} rows */
export function effectsTable(id, rows) {
  const reach = Math.max(...rows.map(([, value]) => Math.abs(value)), 1e-9);
  const cells = rows.map(([label, value, text]) => [
    html("td", {}, label),
    effectCell(value, reach, text),
  ]);
  return html(
    "table",
    { id, class: "effects" },
    cells.map((own) => html("tr", {}, own)),
  );
}

/**
 * An answer as `draw` shows it. Until it comes, the one before it is shown faintly.
 * @template {Kind} K @param {string} id @param {Asked<K>} asked @param {(answer: Answers[K]) => Child} draw
 */
export function whenAnswered(id, { answer, last, error }, draw, waiting = "Working…") {
  const isBusy = !answer && !error;
  return html(
    "div",
    { id, "aria-busy": isBusy, inert: isBusy },
    error ? hint(error) : last ? draw(last) : hint(waiting),
  );
}

/**
 * In a large network, costly work waits for a click on a button.
 * @param {App} app @param {string} label @param {unknown} about What the work depends on.
 * @param {() => Child} draw
 */
export function onRequest(app, label, about, draw, isCostly = app.network.is_large) {
  const key = JSON.stringify([label, about]);
  if (!isCostly || app.state.requested.includes(key)) return draw();
  return row(button(label, () => app.set({ requested: [...app.state.requested, key] })));
}

/** @param {App} app @param {number} feature */
export function featureButton(app, feature, network = app.view.network) {
  const name = app.about.networks[network].sae && wantNames(app, network).answer?.names[feature];
  return quietButton(name ? breakable(`${feature} ${name}`) : `feature ${feature}`, () =>
    app.look({ feature, network, tab: "features" }),
  );
}

/** Two networks may have one name, as a model and its fine-tuned copy do. @param {About} about @param {number} index */
export function networkName({ networks }, index) {
  const { name } = networks[index];
  return networks.length > 1 && networks[0].name === networks[1].name
    ? `${name} (${index + 1})`
    : name;
}
