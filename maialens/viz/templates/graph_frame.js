// What the pages of both kinds of graph share: their colours, rows, and the frame's own controls.

import { asSvgFile, BLUE, ORANGE } from "./diagram.js";
import { download, find, html, signed } from "./dom.js";

/** @param {number} weight */
export const colourOf = (weight) => (weight > 0 ? ORANGE : BLUE);

/** @param {string} id @param {(id: string) => void} pick */
export const pickable = (id, pick) => ({
  cursor: "pointer",
  onclick: () => pick(id),
  onkeydown: (/** @type {KeyboardEvent} */ event) => event.key === "Enter" && pick(id),
});

/** @param {Child} label @param {number} number @param {Child} note */
export const row = (label, number, note = "", kind = "part", format = signed) =>
  html(
    "tr",
    { class: kind },
    html("td", {}, label, note && html("small", {}, " ", note)),
    html("td", {}, format(number)),
  );

/** @param {{low: number | null, high: number | null}} edge */
export const intervalOf = ({ low, high }, format = signed) =>
  low !== null && high !== null && `${format(low)} to ${format(high)}`;

/** @param {{model: {name: string}}} about */
export const standInNote = ({ model: { name } }) =>
  ["mini", "maia3-mini", "othello-mini"].includes(name) &&
  ` ${name} is a stand-in, not a released network.`;

/** Draw the page now, and whenever its size changes. @param {() => void} draw */
export function show(draw) {
  find("#save").onclick = () =>
    download("graph.svg", asSvgFile(find("#picture > svg"), find("defs")));
  // A page that holds this one in a dialog cannot hear its keys.
  addEventListener("keydown", ({ key }) => key === "Escape" && parent.postMessage(key, "*"));
  new ResizeObserver(draw).observe(find("#picture"));
}
