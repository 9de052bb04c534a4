// How the line on the board changes. The loaded game is never touched, and a line that leaves the
// board is kept as a variation.

export const STARTING_FEN = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1";
const N_VARIATIONS = 20;

/** How many first moves two lines share, or -1 if they start apart. @param {Line} a @param {Line | null} b */
export function sharedPlies(a, b) {
  if (a.fen !== b?.fen) return -1;
  const parting = a.moves.findIndex((move, i) => move !== b.moves[i]);
  return parting < 0 ? a.moves.length : parting;
}

/** @param {Line} line @param {Line | null} longer */
export const isStartOf = (line, longer) => sharedPlies(line, longer) === line.moves.length;

/** @param {View} view */
export const isOnGame = (view) => sharedPlies(view, view.game) >= view.ply;

/** The move that was played in the game from the position on the board. @param {View} view */
export const playedMove = (view) => (isOnGame(view) ? view.game?.moves[view.ply] : undefined);

/** @param {View} view @param {Line} line @returns {Partial<View>} */
export function onLine(
  view,
  { fen, moves },
  ply = moves.length,
  title = fen === view.fen ? view.title : "",
) {
  const leaving = view.moves.length || view.title ? [{ fen: view.fen, moves: view.moves }] : [];
  const variations = [...leaving, ...view.variations]
    .filter((old) => !isStartOf(old, { fen, moves }) && !isStartOf(old, view.game))
    .slice(0, N_VARIATIONS);
  const left_at = isOnGame(view) ? view.ply : view.left_at;
  return { fen, moves, ply, title, variations, left_at, move: null };
}

/** Moves from the position on the board. Those of a known line lead back into it. @param {View} view @param {string[]} moves */
export function afterMoves(view, moves) {
  const line = { fen: view.fen, moves: [...view.moves.slice(0, view.ply), ...moves] };
  // The model replies only at the end of a line, so against it the old moves must not follow.
  const known = view.opponent ? [] : [view, view.game, ...view.variations];
  return {
    ...onLine(view, known.find((one) => isStartOf(line, one)) ?? line, line.moves.length),
    square: null,
  };
}

/** @param {Game} game */
export const gameKey = ({ title, white_elo, black_elo, fen, moves }) =>
  JSON.stringify([title, white_elo, black_elo, fen, moves]);

/** The listed games, the one on the board and some more, each once. @param {App} app @param {Game[]} more */
export function gamesWith({ state, view }, more = []) {
  const games = [...state.games, ...(view.game ? [view.game] : []), ...more];
  return [...new Map(games.map((game) => [gameKey(game), game])).values()];
}

/**
 * Put a game on the board. The game that leaves keeps its variations until it comes back, and
 * what was tried without a game goes along to this one.
 * @param {App} app @param {Game} game @param {Partial<State>} more
 */
export function openGame(app, game, more = {}) {
  const [{ view }, { fen, moves, white_elo, black_elo }] = [app, game];
  const { variations: leaving = [] } = onLine(view, view.game ?? game);
  const shelved = { ...app.state.shelved, ...(view.game && { [gameKey(view.game)]: leaving }) };
  const variations = [...(view.game ? [] : leaving), ...(shelved[gameKey(game)] ?? [])];
  app.change(
    {
      game,
      fen,
      moves,
      ply: 0,
      white_elo,
      black_elo,
      other_elo: white_elo + black_elo > 3000 ? 1000 : 2000,
      variations: variations.slice(0, N_VARIATIONS),
      title: "",
      move: null,
      opponent: null,
    },
    { more: { games: gamesWith(app), shelved, ...more } },
  );
}

/** @param {App} app @param {number} ply */
export function step(app, ply) {
  app.look({ ply: Math.min(app.view.moves.length, Math.max(0, ply)), move: null });
}

/** @param {App} app @param {number} ply */
export function goToGame(app, ply) {
  const { view } = app;
  if (!view.game || (isStartOf(view.game, view) && isStartOf(view, view.game))) step(app, ply);
  else app.change({ ...onLine(view, view.game, ply, ""), opponent: null });
}
