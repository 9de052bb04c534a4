// The box under the board, which takes moves, positions, games and links; and opening a file.

import { button, count, html } from "../../viz/templates/dom.js";
import { boardOf } from "./asking.js";
import { afterMoves, gamesWith, onLine, openGame } from "./lines.js";
import { isLink, received } from "./links.js";

/** @param {App} app @param {string} text */
const refuse = (app, text) => app.set({ message: { text, isError: true } });

/** @param {App} app */
const refuseSize = (app) =>
  refuse(
    app,
    `That is over ${count(app.about.largest_input)} characters. Start the explorer with --games to read a large file.`,
  );

/** @param {App} app @param {Answers["read"]} found */
function take(app, { moves, line, games, note }) {
  const listed = gamesWith(app, games);
  const total = games && listed.length > games.length && `The list now has ${listed.length} games.`;
  const text = [note, total].filter(Boolean).join(" ");
  const more = { games: listed, message: text ? { text, isError: false } : null };
  if (games) openGame(app, games[0], more);
  else if (line) app.change(onLine(app.view, line, line.moves.length, "Pasted position"), { more });
  else app.change(afterMoves(app.view, moves ?? []), { more });
}

/** @param {App} app */
async function submit(app, entered = app.state.entry) {
  const [text, board] = [entered.trim(), boardOf(app.view)];
  if (!text) return;
  if (text.length > app.about.largest_input) return refuseSize(app);
  // The box is emptied at once, so that the next move can be typed. What is refused comes back.
  app.set({ entry: "" });
  const giveBack = () => app.set({ entry: app.state.entry || text });
  if (isLink(text)) {
    const { view, message } = await received(app, text);
    if (view) return app.change(view, { more: { message } });
    giveBack();
    return app.set({ message });
  }
  const reply = await app.host.ask("read", { view: board, text });
  const isStale = "moves" in reply && JSON.stringify(board) !== JSON.stringify(boardOf(app.view));
  if (reply.error === undefined && !isStale) return take(app, reply);
  giveBack();
  refuse(app, reply.error ?? "The position changed before that was read. Press Enter again.");
}

/** @param {App} app @param {File} file */
export async function openFile(app, file) {
  if (file.size > app.about.largest_input) return refuseSize(app);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const [ending] = file.name
    .toLowerCase()
    .match(/\.(pgn|fen|epd|csv|parquet|json|ndjson|jsonl)(\.(zst|gz|bz2))?$/) ?? [".pgn"];
  const content = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  const reply = await app.host.ask("read", { file: content, ending });
  if (reply.error === undefined) take(app, reply);
  else refuse(app, reply.error);
}

/** @param {App} app */
export function entryBox(app) {
  const { entry, message } = app.state;
  const box = html("textarea", {
    id: "entry",
    rows: 1,
    value: entry,
    spellcheck: "false",
    placeholder: "Moves, FEN, PGN or link",
    "aria-label": "Moves, FEN, PGN or link",
    oninput: (event) => app.set({ entry: event.target.value }),
    onpaste(event) {
      const { selectionStart, selectionEnd, value } = event.target;
      // What is pasted beside typed text is a part of something, and waits for Enter.
      if ((value.slice(0, selectionStart) + value.slice(selectionEnd)).trim()) return;
      event.preventDefault();
      submit(app, event.clipboardData.getData("text"));
    },
    onkeydown(event) {
      if (event.key !== "Enter" || event.shiftKey) return;
      event.preventDefault();
      submit(app);
    },
  });
  const chooser = html("input", {
    type: "file",
    hidden: true,
    async onchange({ target }) {
      if (target.files[0]) await openFile(app, target.files[0]);
      target.value = "";
    },
  });
  const choose = (/** @type {any} */ event) => event.currentTarget.nextSibling.click();
  return [
    html("div", { class: "line" }, box, button("Open file", choose), chooser),
    html(
      "p",
      { id: "message", class: "message error", role: "alert" },
      message?.isError && message.text,
    ),
  ];
}

/** A message that is no refusal. It stands apart from the box, to leave the game its room. @param {App} app */
export const notice = ({ state: { message } }) =>
  html("p", { id: "notice", class: "message", role: "status" }, !message?.isError && message?.text);
