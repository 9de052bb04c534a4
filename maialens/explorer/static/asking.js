// The questions that several components ask. Each holds only the part of the view that its answer
// depends on, so an answer outlives the changes that cannot affect it.

/** @param {View} view */
export const boardOf = ({ fen, moves, ply }) => ({ fen, moves: moves.slice(0, ply), ply });

/** @param {View} view */
export const positionOf = (view) => ({
  ...boardOf(view),
  white_elo: view.white_elo,
  black_elo: view.black_elo,
});

/** @param {View} view */
export const uneditedOf = (view) => ({ ...positionOf(view), network: view.network });

/** @param {View} view */
export const editedOf = (view) => ({ ...uneditedOf(view), edits: view.edits });

/** @param {App} app */
export const wantBoard = (app) => app.want("board", { view: boardOf(app.view) });

/** @param {App} app */
export const wantMoves = (app) =>
  app.want("moves", { view: { ...positionOf(app.view), edits: app.view.edits } });

/** @param {App} app */
export const wantSquare = (app) =>
  app.want("square", { view: { ...editedOf(app.view), square: app.view.square } });

/** @param {App} app */
export const wantActive = (app) =>
  app.want("active", { view: { ...positionOf(app.view), edits: app.view.edits } });

/** @param {App} app @param {number} feature */
export const wantActivation = (app, feature) =>
  app.want("activation", { view: uneditedOf(app.view), feature });

/** @param {App} app @param {number} feature */
export const wantCard = (app, feature) =>
  app.want("card", { view: { network: app.view.network }, feature });

/**
 * A feature's largest value, here or on its card. Until the card has come, a guess from the SAE
 * stands in for the card's.
 * @param {App} app @param {number} feature
 */
export function peakOf(app, feature) {
  const here = wantActivation(app, feature).answer?.values[app.view.network] ?? [];
  const elsewhere = wantCard(app, feature).answer?.top[0]?.[2];
  return Math.max(elsewhere || (app.network.sae?.scale ?? 1), ...here);
}

/** @param {App} app */
export const wantNames = (app, network = app.view.network) =>
  app.want("names", { view: { network }, version: app.state.namesVersion });

/** @param {Record<string, number>} probs */
export const likeliest = (probs) => Object.keys(probs).sort((a, b) => probs[b] - probs[a]);

/** The move that Why explains: the one picked, or the unedited network's top move. @param {App} app */
export function explainedMove(app) {
  const moves = wantMoves(app).answer;
  const column = moves?.columns.find((one) => one.network === app.view.network && !one.is_edited);
  if (!moves || !column) return null;
  const uci =
    app.view.move && app.view.move in moves.legal ? app.view.move : likeliest(column.probs)[0];
  return { san: moves.legal[uci], question: { view: { ...uneditedOf(app.view), move: uci } } };
}

/** @param {App} app */
export const isEdited = ({ view }) => view.edits.some((edit) => edit.network === view.network);
