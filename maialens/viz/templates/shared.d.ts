// The types that the pages share. Only the type checker reads this file.

/** What an element may hold. `false` and `null` stand for a part that is not shown. */
type Child = Node | string | number | false | null | undefined | Child[];

// biome-ignore lint/suspicious/noExplicitAny: Each handler knows its own kind of event.
type Attributes = { [handler: `on${string}`]: ((event: any) => unknown) | undefined } & {
  [name: string]: unknown;
};

/** A FEN, the mover's rating, an activation, and perhaps the square on which it is largest. */
type Example = [string, number, number, (string | null)?];

/** As `Catalogue.index` gives it. */
interface FeatureIndex {
  rows: [density: number, rating: number, concepts: [string, number][], name: string][];
  counts: Record<string, number>;
}

interface FeatureRow {
  id: number;
  name: string;
  /** Whether the search found it by its name or its number. */
  isNamed: boolean;
  concept: string;
  auc: number;
  density: number;
  rating: number;
}

/** As `FeatureSummary` in Python. */
interface FeatureSummary {
  density: number;
  top: Example[];
  across: Example[];
  histogram: number[];
  by_level: number[];
  concepts: [string, number][];
  squares: [string, number][];
  promotes: [string, number][];
  suppresses: [string, number][];
  name: string;
  fired_on: string[];
  top_moves: string[];
  opponent_elos: number[];
  fens_with_history: string[];
}

/** One of the positions on a feature's card. */
interface CardPosition {
  fen: string;
  withHistory: string;
  elo: number;
  opponentElo: number;
}

interface GraphNode {
  id: string;
  kind: "input" | "rating" | "feature" | "error" | "logit" | "sae";
  layer: number;
  place: string;
  feature: number | null;
  name: string;
  activation: number | null;
  influence: number;
  examples: Example[];
  /** For an SAE's feature: how far it falls when the piece on each of some squares is removed. */
  rests_on?: [square: string, fall: number][];
}

interface GraphEdge {
  source: string;
  target: string;
  weight: number;
  low: number | null;
  high: number | null;
  influence: number;
  heads: Record<string, number>;
}

/** As `Graph.to_dict` gives it. */
interface Graph {
  nodes: GraphNode[];
  edges: GraphEdge[];
  scores: { traced: number; replacement: number | null };
  about: {
    n_positions: number;
    model: { name: string };
    first: { fen: string; elo: number; opponent_elo?: number; moves: string[]; san: string[] };
    sae_features?: (GraphNode & { weight: number })[];
  };
}
