// The whole page, from the state.

import { button, html } from "../../viz/templates/dom.js";
import { wantMoves } from "./asking.js";
import { liveBoard } from "./board.js";
import { hint, networkName, row } from "./controls.js";
import { ratingCurves } from "./curves.js";
import { editsPanel } from "./edits.js";
import { entryBox, notice, openFile } from "./entry.js";
import { differingFeatures, featuresPanel } from "./features.js";
import { gamePanel } from "./game.js";
import { keepPanel } from "./keep.js";
import { moveList, ratingSliders } from "./moves.js";
import { boardButtons, caption } from "./play.js";
import { setupPanel } from "./setup.js";
import { squarePanel } from "./square.js";
import { graphDialog, whyPanel } from "./why.js";

/** @type {Record<Tab, [label: string, draw: (app: App) => Child]>} */
const TABS = {
  why: ["Why", whyPanel],
  square: ["Square", squarePanel],
  features: ["Features", featuresPanel],
  edits: ["Edits", editsPanel],
  keep: ["Keep", keepPanel],
};

/** @param {App} app */
function title({ about }) {
  const names = about.networks.map((_, i) => networkName(about, i));
  const standIns = names.filter((name) => ["mini", "maia3-mini"].includes(name));
  const verb = standIns.length > 1 ? "are small stand-ins" : "is a small stand-in";
  return html(
    "div",
    {},
    html(
      "h1",
      {},
      names.map((name, i) => [i > 0 && " and ", html("span", {}, name)]),
    ),
    standIns.length > 0 && hint(`${standIns.join(" and ")} ${verb}, not a released network.`),
  );
}

/** @param {App} app */
function networkChooser(app) {
  const { about, view } = app;
  const choose = (/** @type {number} */ network) =>
    app.look({ network, head: null, feature: about.shares_features ? view.feature : null });
  return row(
    html("span", { class: "hint" }, "Look into"),
    about.networks.map((_, i) =>
      button(networkName(about, i), () => choose(i), { "aria-pressed": i === view.network }),
    ),
  );
}

/** @param {App} app */
function tabs(app) {
  const [{ tab }, { answer, error }] = [app.view, wantMoves(app)];
  const names = /** @type {Tab[]} */ (Object.keys(TABS));
  const tabButton = (/** @type {Tab} */ own) =>
    button(TABS[own][0], () => app.look({ tab: own }), {
      role: "tab",
      "aria-selected": own === tab,
    });
  const isWithoutMoves = tab === "why" && !answer;
  return [
    app.about.networks.length > 1 && networkChooser(app),
    html("div", { id: "tabs", role: "tablist" }, names.map(tabButton)),
    html(
      "div",
      { id: "panel", role: "tabpanel", class: "card" },
      html(
        "div",
        { id: `tab-${tab}` },
        isWithoutMoves ? hint(error ?? "Working…") : TABS[tab][1](app),
      ),
    ),
  ];
}

/** @param {App} app */
export function page(app) {
  const { draft, isGraphOpen } = app.state;
  const takesRatings = app.about.networks.some((network) => network.takes_ratings);
  const dropping = {
    ondragover: (/** @type {DragEvent} */ event) => event.preventDefault(),
    ondrop(/** @type {DragEvent} */ event) {
      const file = event.dataTransfer?.files[0];
      if (!file) return;
      event.preventDefault();
      openFile(app, file);
    },
  };
  return html(
    "div",
    { id: "app", tabindex: -1, ...dropping },
    html(
      "section",
      { id: "left" },
      liveBoard(app),
      draft
        ? setupPanel(app, draft)
        : [caption(app), boardButtons(app), entryBox(app), gamePanel(app)],
    ),
    html(
      "section",
      { id: "middle" },
      title(app),
      takesRatings && ratingSliders(app),
      draft
        ? hint("Press Done to analyse the new position.")
        : [
            moveList(app),
            !wantMoves(app).error && [
              takesRatings && ratingCurves(app),
              app.about.shares_features && differingFeatures(app),
            ],
          ],
      notice(app),
    ),
    html("section", { id: "right" }, !draft && tabs(app)),
    isGraphOpen && graphDialog(app),
  );
}
