// The Keep tab.

import { asSvgFile } from "../../viz/templates/diagram.js";
import { button, copyButton, download, html } from "../../viz/templates/dom.js";
import { editedOf, wantBoard } from "./asking.js";
import { hint, row } from "./controls.js";
import { linkTo } from "./links.js";

/** @param {string} id @param {string} title @param {number} rows @param {string} [text] */
const field = (id, title, rows, text = "", copied = title) => [
  html(
    "div",
    { class: "row spread" },
    html("h3", {}, title[0].toUpperCase() + title.slice(1)),
    text && copyButton(`Copy ${copied}`, text),
  ),
  html(
    "textarea",
    { id, rows, readonly: true, value: text, spellcheck: "false", "aria-label": title },
    text,
  ),
];

/** @param {any} event */
function saveBoard(event) {
  const root = event.target.getRootNode();
  const picture = root.querySelector("#board > svg").cloneNode(true);
  for (const side of ["width", "height"]) picture.setAttribute(side, 480);
  download("board.svg", asSvgFile(picture, root.querySelector("defs")));
}

/** @param {App} app */
export function keepPanel(app) {
  const [{ about, view, host }, board] = [app, wantBoard(app).answer];
  return [
    html(
      "div",
      { class: "row spread" },
      html("h2", {}, "Keep this"),
      row(button("Save the board as SVG", saveBoard)),
    ),
    field("link", "link", 1, host.address + linkTo(about, view)),
    hint(
      "It holds the whole view. To open it later, start the explorer again",
      about.command && [" with ", html("code", {}, about.command)],
      ", and paste the link into the box under the board.",
    ),
    field("fen", "FEN", 1, board?.fen),
    field("history", "position with history", 1, board?.with_history, "position"),
    hint(
      "A FEN has no history, which most networks read. The box under the board and Positions.from_fens take either text.",
    ),
    field("code", "Python", 12, app.want("code", { view: editedOf(view) }).answer?.code),
  ];
}
