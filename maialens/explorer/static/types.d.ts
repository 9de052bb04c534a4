// The explorer's state, and what the server answers. Only the type checker reads this file.

/** A position, and moves from it as UCI. */
interface Line {
  fen: string;
  moves: string[];
}

interface Game extends Line {
  title: string;
  white_elo: number;
  black_elo: number;
}

interface FeatureEdit {
  feature: number;
  amount: number;
  square: string | null;
  off: boolean;
  network: number;
}

interface HeadEdit {
  layer: number;
  head: number;
  network: number;
}

type Colour = "white" | "black";
type Tab = "why" | "square" | "features" | "edits" | "keep";

/** All that a link keeps and Undo restores. `View` in view.py explains each field. */
interface View extends Line {
  ply: number;
  game: Game | null;
  left_at: number;
  variations: Line[];
  white_elo: number;
  black_elo: number;
  other_elo: number;
  edits: (FeatureEdit | HeadEdit)[];
  network: number;
  move: string | null;
  square: string | null;
  head: [layer: number, head: number] | null;
  feature: number | null;
  tab: Tab;
  flipped: boolean;
  opponent: Colour | null;
  title: string;
  search: string;
}

/** A position that is being set up, and may be impossible so far. */
interface Draft {
  /** From a1 to h8, with "" for an empty square. */
  pieces: string[];
  turn: "w" | "b";
  castling: string;
  /** The piece that a click puts down. */
  brush: string;
  moveNumber: string;
}

/** Everything that the page shows follows from this and from the server's answers. */
interface State {
  view: View;
  /** The views that Undo and Redo go to, the nearest last. */
  past: View[];
  future: View[];
  /** The games that can be picked: the command's, and those opened since. */
  games: Game[];
  /** The variations of the games that are not on the board, by `gameKey`. */
  shelved: Record<string, Line[]>;
  draft: Draft | null;
  /** While a position is being set up, Undo and Redo go to these. */
  pastDrafts: Draft[];
  futureDrafts: Draft[];
  /** What is typed in the box under the board, and what is said of the last action. */
  entry: string;
  message: { text: string; isError: boolean } | null;
  /** A pawn's move that waits for its piece to be chosen. */
  promoting: string | null;
  /** The square of the keyboard's cursor, while the board has one. */
  cursor: string | null;
  /** The square of the piece in hand, or null if it is the draft's brush; and where the pointer is. */
  drag: { from: string | null; x: number; y: number } | null;
  /** Whether one slider moves both ratings. */
  together: boolean;
  /** The keys of the costly answers that the user has asked for. */
  requested: string[];
  /** Raised when a feature is renamed, so that the names are asked for again. */
  namesVersion: number;
  /** The layer whose heads are shown, in a network that has too many to show all. */
  layer: number;
  isGraphOpen: boolean;
}

interface NetworkAbout {
  name: string;
  /** Short hashes of the model's weights, and of the SAE's. */
  weights: string[];
  takes_ratings: boolean;
  n_layers: number;
  n_heads: number;
  is_large: boolean;
  sae: { hook: string; size: number; on_squares: boolean; scale: number } | null;
}

interface About {
  networks: NetworkAbout[];
  shares_features: boolean;
  command: string;
  largest_input: number;
  slider: [number, number];
  start: View;
  games: Game[];
}

interface BoardAnswer {
  fen: string;
  with_history: string;
  /** Each legal move's SAN, by its UCI. */
  legal: Record<string, string>;
  last: string | null;
  check: string | null;
  ending: string | null;
}

interface Column {
  network: number;
  is_edited: boolean;
  probs: Record<string, number>;
  win: number;
}

type PartKind = "piece" | "head" | "feature";
type Effects = Record<string, number>;
type EffectsByKind = Partial<Record<PartKind, Effects>>;
/** A feature's value in each of some networks, on one square if it has squares. */
type ActiveFeature = { feature: number; square: string | null; values: number[] };
type FeatureTable = { networks: number[]; strongest: ActiveFeature[]; differing: ActiveFeature[] };

/** What each kind of question gives. session.py has a method for each. */
interface Answers {
  about: About;
  checked: { view: View };
  board: BoardAnswer;
  line: { moves: [number: string, san: string][] };
  read: { moves?: string[]; line?: Line; games?: Game[]; note?: string | null };
  code: { code: string };
  names: { names: Record<string, string>; typed: number[] };
  rename: { kept_in: string };
  index: FeatureIndex & { searched: string };
  card: FeatureSummary;
  moves: BoardAnswer & { columns: Column[]; in_opening: boolean };
  curves: {
    elos: number[];
    top: string[];
    curves: Record<string, number[]>;
    plays_like?: { elo: number; kl: number; before: number };
  };
  strip: { plies: { played: number; top: string[] }[] };
  why: { log_odds: number; effects: EffectsByKind; beside?: EffectsByKind; is_estimate: boolean };
  without: { log_odds: number | null };
  rating: { elos: number[]; probs: number[]; total: number; head: Effects; square: Effects };
  graph: { html: string; json: string };
  square: {
    attention: number[][][] | null;
    features?: FeatureTable[];
    hook?: string;
    channels?: [number, number][];
  };
  active: { features: FeatureTable[] };
  /** By network: a value for each square, or one for the whole board. */
  activation: { values: Record<string, number[]> };
}

type Kind = keyof Answers;
type Question = { view?: Partial<View>; [more: string]: unknown };
type Reply<K extends Kind> = (Answers[K] & { error?: undefined }) | { error: string };

/** What is known so far. While a question is on its way, `last` is the answer that it replaces. */
interface Asked<K extends Kind> {
  answer?: Answers[K];
  last?: Answers[K];
  error?: string;
}

/** What differs between a browser's page and a notebook's widget. */
interface Host {
  ask<K extends Kind>(kind: K, question: Question): Promise<Reply<K>>;
  /** Keep the view, as a new step in the browser's history or in place of the present one. */
  save(view: View, link: string, isStep: boolean): void;
  /** Report the first view, and each later one from outside: a link's text, or a view itself. */
  watch(report: (given: string | Partial<View>) => void): void;
  /** Report each step of the browser's Back and Forward. */
  onTravel?(act: (isBack: boolean) => void): void;
  /** Keep a part of the state when the page is left. After a reload it is in `restored`. */
  keep?(kept: () => Partial<State>): void;
  restored?: Partial<State>;
  /** What comes before the "#" of a link. */
  address: string;
  /** Where keys are heard, if the explorer has the whole page. */
  keys?: Document;
}

/** What a component is given. */
interface App {
  about: About;
  state: State;
  view: View;
  /** The network that the tabs are about. */
  network: NetworkAbout;
  host: Host;
  /** Change the state. */
  set(changes: Partial<State>): void;
  /** Change the view in a way that Undo skips, as looking at another move does. */
  look(changes: Partial<View>, more?: Partial<State>): void;
  /** Change the view as a step that can be undone. Steps in a row with one `gesture` are one. */
  change(changes: Partial<View>, options?: { gesture?: string; more?: Partial<State> }): void;
  /** Change the position that is being set up, as a step that can be undone. */
  changeDraft(changes: Partial<Draft>): void;
  openGraph(): void;
  undo(): void;
  redo(): void;
  /** Say that an answer is wanted on the screen. The page is drawn again when it comes. */
  want<K extends Kind>(kind: K, question: Question): Asked<K>;
}
