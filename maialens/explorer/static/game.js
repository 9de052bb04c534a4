// The loaded game, the strip over it, and the variations.

import { html, percent, range } from "../../viz/templates/dom.js";
import { hint, networkName, numberField, onRequest, quietButton, select } from "./controls.js";
import {
  gameKey,
  gamesWith,
  goToGame,
  isOnGame,
  isStartOf,
  onLine,
  openGame,
  sharedPlies,
  step,
} from "./lines.js";

/** @param {App} app @param {Line} line */
const namesOf = (app, { fen, moves }) =>
  app.want("line", { view: { fen, moves } }).answer?.moves ?? [];

/**
 * A line's moves from some ply on. Only the current one is a Tab stop; the arrow keys reach the rest.
 * @param {App} app @param {Line} line @param {number} current @param {(ply: number) => void} go
 */
function moveButtons(app, line, current, go, first = 0) {
  return namesOf(app, line)
    .slice(first)
    .map(([number, san], i) => {
      const isCurrent = first + i + 1 === current;
      const label = [
        !(i && number.includes("...")) && html("span", { class: "number" }, number),
        san,
      ];
      return quietButton(label, () => go(first + i + 1), {
        "aria-current": isCurrent,
        tabindex: isCurrent ? 0 : -1,
      });
    });
}

/** The strip's answers, which come a few plies at a time. @param {App} app @param {Game} game */
function comparedPlies(app, { fen, moves }, size = 16) {
  const { white_elo, black_elo, other_elo } = app.view;
  return range(Math.ceil(moves.length / size)).flatMap((chunk) => {
    const line = { fen, moves: moves.slice(0, (chunk + 1) * size), ply: chunk * size };
    const { answer } = app.want("strip", { view: { ...line, white_elo, black_elo, other_elo } });
    return range(line.moves.length - line.ply).map((i) => answer?.plies[i]);
  });
}

/** @param {App} app @param {Game} game @param {boolean} isCostly */
function strip(app, game, isCostly) {
  const { view, about } = app;
  const [plies, names] = [comparedPlies(app, game, isCostly ? 1 : 16), namesOf(app, game)];
  const isOfNetworks = about.networks.length > 1;
  const sides = isOfNetworks
    ? [0, 1].map((i) => networkName(about, i))
    : ["the model", `at ${view.other_elo} it`];
  const differing = range(plies.length).filter((ply) => new Set(plies[ply]?.top).size > 1);
  const topsAt = (/** @type {number} */ ply) =>
    plies[ply]?.top.map((san, i) => `${sides[i]} plays ${san}`).join(", and ");
  const cell = (/** @type {number} */ ply) => {
    const found = plies[ply];
    return html("div", {
      class: [differing.includes(ply) && "differs", isOnGame(view) && ply === view.ply && "current"]
        .filter(Boolean)
        .join(" "),
      style: `--share: ${100 * (found?.played ?? 0)}%`,
      title: found && `${names[ply]?.join("")} has ${percent(found.played)}; ${topsAt(ply)}.`,
      onclick: () => goToGame(app, ply),
    });
  };
  const next = differing.find((ply) => ply > view.ply) ?? differing[0];
  const otherElo = numberField(
    "Rating to compare with",
    view.other_elo,
    (other_elo) => app.change({ other_elo }),
    { min: 100, max: 4000 },
  );
  const isWorking = plies.includes(undefined);
  return [
    html(
      "div",
      { id: "strip", "aria-busy": isWorking, role: "img", "aria-label": "The game, move by move" },
      range(plies.length).map(cell),
    ),
    hint(
      "Bars: the played move's probability",
      isOfNetworks && ` in ${sides[0]}`,
      view.edits.length > 0 ? ", unedited. " : ". ",
      (isOfNetworks || app.network.takes_ratings) && [
        "Orange: ",
        isOfNetworks ? "the networks differ" : ["a rating of ", otherElo, " plays otherwise"],
        isWorking ? "… " : ` (${differing.length} of ${plies.length}). `,
        next !== undefined &&
          // It is meant to be clicked again and again, so every click counts.
          html(
            "button",
            {
              type: "button",
              class: "quiet",
              onclick: () => goToGame(app, next),
              "aria-label": "Next difference",
            },
            "Next",
          ),
      ],
    ),
    isOnGame(view) &&
      differing.includes(view.ply) &&
      html("p", { id: "difference", class: "hint" }, `Here ${topsAt(view.ply)}.`),
  ];
}

/** @param {App} app @param {Game} game */
function gameChooser(app, game) {
  const games = gamesWith(app);
  const label = (/** @type {Game} */ one) =>
    `${one.title || "Game"} (${one.white_elo}, ${one.black_elo})`;
  if (games.length === 1) return html("p", { id: "title", class: "strong" }, label(game));
  return select(
    "Game",
    games.map((one, i) => [i, `${i + 1}. ${label(one)}`]),
    games.map(gameKey).indexOf(gameKey(game)),
    (i) => openGame(app, games[Number(i)]),
  );
}

/** @param {App} app @param {Line} line */
function variationButton(app, line) {
  const { view } = app;
  const parting = Math.max(
    0,
    Math.min(
      line.moves.length - 1,
      Math.max(sharedPlies(line, view.game), sharedPlies(line, view)),
    ),
  );
  const [first, ...rest] = namesOf(app, line).slice(parting);
  const label = first
    ? [first.join(""), ...rest.slice(0, 2).map(([, san]) => san), rest[2] ? "…" : ""]
        .join(" ")
        .trim()
    : "another position";
  return quietButton(`(${label})`, () => app.change({ ...onLine(view, line), opponent: null }));
}

/** @param {App} app */
export function gamePanel(app) {
  const { view } = app;
  const { game } = view;
  const isCostly = app.about.networks.some((network) => network.is_large);
  const hasOwnRatings =
    game && (game.white_elo !== view.white_elo || game.black_elo !== view.black_elo);
  const isApart = !isStartOf(view, game);
  const isVariation = view.fen === game?.fen && !view.title;
  return html(
    "div",
    { id: "game" },
    game &&
      html(
        "div",
        {},
        gameChooser(app, game),
        game.moves.length > 0 &&
          onRequest(
            app,
            "Compare over the whole game",
            game,
            () => strip(app, game, isCostly),
            isCostly,
          ),
        hasOwnRatings &&
          app.network.takes_ratings &&
          hint(
            quietButton("Use the players' ratings", () =>
              app.change({ white_elo: game.white_elo, black_elo: game.black_elo }),
            ),
          ),
      ),
    game &&
      html(
        "div",
        { id: "line", class: "moves" },
        moveButtons(app, game, isOnGame(view) ? view.ply : -1, (ply) => goToGame(app, ply)),
      ),
    isApart &&
      game &&
      html(
        "div",
        { id: "apart", class: "line spread" },
        html("span", { class: "strong" }, isVariation ? "Variation" : "Another position"),
        quietButton("Back to the game", () =>
          goToGame(app, isVariation ? sharedPlies(view, game) : view.left_at),
        ),
      ),
    isApart &&
      html(
        "div",
        { id: "variation", class: "moves" },
        moveButtons(
          app,
          view,
          view.ply,
          (ply) => step(app, ply),
          Math.max(0, sharedPlies(view, game)),
        ),
      ),
    view.variations.length > 0 &&
      html(
        "div",
        { id: "variations", class: "moves hint" },
        "Tried before: ",
        view.variations.map((line) => variationButton(app, line)),
      ),
  );
}
