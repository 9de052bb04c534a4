// The Edits tab.

import { SQUARES } from "../../viz/templates/diagram.js";
import { button, html } from "../../viz/templates/dom.js";
import { peakOf, wantActivation } from "./asking.js";
import {
  checkbox,
  featureButton,
  headRows,
  hint,
  networkName,
  numberField,
  quietButton,
} from "./controls.js";

/** @param {App} app @param {FeatureEdit} edit */
function featureSlider(app, edit) {
  const { view } = app;
  const { feature, square, amount, off } = edit;
  const label = `Feature ${feature}${square ? ` on ${square}` : ""}`;
  const values = wantActivation(app, feature).answer?.values[view.network];
  const value = values && (square ? values[SQUARES.indexOf(square)] : Math.max(...values));
  // Far enough down to cancel the feature, and up to go well beyond its peak.
  const reach = Math.ceil(Math.max(2 * peakOf(app, feature), Math.abs(amount)));
  const change = (/** @type {Partial<FeatureEdit>} */ changes) =>
    app.change(
      { edits: view.edits.map((one) => (one === edit ? { ...edit, ...changes } : one)) },
      { gesture: `${label} ${Object.keys(changes)}` },
    );
  const oninput = (/** @type {any} */ event) => change({ amount: Number(event.target.value) });
  return html(
    "div",
    { class: "edit" },
    html(
      "div",
      { class: "row spread" },
      html("span", {}, featureButton(app, feature), square && ` on ${square}`),
      quietButton("Remove", () => app.change({ edits: view.edits.filter((one) => one !== edit) }), {
        "aria-label": `Remove ${label}`,
      }),
    ),
    html(
      "div",
      { class: "slider" },
      html("input", {
        type: "range",
        min: -reach,
        max: reach,
        step: 0.01,
        value: amount,
        disabled: off,
        oninput,
        "aria-label": label,
      }),
      numberField(`Amount to add to ${label}`, amount, (typed) => change({ amount: typed }), {
        min: -1e6,
        max: 1e6,
        step: "any",
        disabled: off,
      }),
    ),
    hint(
      `Unedited, it is ${value?.toFixed(2) ?? "…"} ${!square && values?.[1] !== undefined ? "at most" : "here"}. `,
      checkbox("Set it to 0 instead", off, (isOff) => change({ off: isOff })),
    ),
  );
}

/** @param {App} app @param {number} layer @param {number} head */
function headSwitch(app, layer, head) {
  const { edits, network } = app.view;
  const others = edits.filter(
    (edit) =>
      !("head" in edit && edit.layer === layer && edit.head === head && edit.network === network),
  );
  const isOff = others.length < edits.length;
  return button(
    `${layer}.${head}`,
    () => app.change({ edits: isOff ? others : [...edits, { layer, head, network }] }),
    { class: "head", "aria-pressed": isOff, "aria-label": `Switch off head ${layer}.${head}` },
  );
}

/** @param {App} app */
export function editsPanel(app) {
  const [{ edits, network }, { n_layers, sae }] = [app.view, app.network];
  const { about } = app;
  const isOneOfTwo = about.networks.length > 1;
  const others = edits.filter((edit) => edit.network !== network);
  const offHeads = edits.flatMap((edit) =>
    "head" in edit && edit.network === network ? `${edit.layer}.${edit.head}` : [],
  );
  return [
    html(
      "div",
      { class: "row spread" },
      html("h2", {}, `Edit ${isOneOfTwo ? networkName(about, network) : "the model"}`),
      button(
        isOneOfTwo ? "Remove its edits" : "Remove all edits",
        () => app.change({ edits: others }),
        { disabled: others.length === edits.length },
      ),
    ),
    isOneOfTwo &&
      others.length > 0 &&
      html(
        "p",
        { class: "message" },
        `${networkName(about, 1 - network)} has edits of its own. Look into it to see them.`,
      ),
    hint("Edits act together. The list of moves shows the edited model beside the unedited one."),
    sae &&
      html(
        "div",
        {},
        html("h3", {}, "Add to a feature"),
        hint("Open a feature, and press Steer to get its slider here."),
        edits.map(
          (edit) => "feature" in edit && edit.network === network && featureSlider(app, edit),
        ),
      ),
    n_layers > 0 && [
      html("h3", {}, "Switch heads off"),
      headRows(app, (layer, head) => headSwitch(app, layer, head)),
      offHeads.length > 0 && hint(`Switched off: ${offHeads.join(", ")}.`),
    ],
  ];
}
