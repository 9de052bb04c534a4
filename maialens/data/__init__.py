"""What ships with maialens: `mini`, games sampled from it, and Stockfish's view of them."""

from pathlib import Path

FOLDER = Path(__file__).parent


def bundled_games() -> Path:
    """A PGN file of games that `mini` played against itself, at all levels."""
    return FOLDER / "games.pgn.zst"


def bundled_evaluations() -> Path:
    """Evaluations, in Lichess's format, of the bundled games' threatened positions."""
    return FOLDER / "threatened.jsonl.zst"
