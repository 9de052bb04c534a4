"""What ships with maialens: `mini`, games sampled from it, and Stockfish's view of them."""

from pathlib import Path

FOLDER = Path(__file__).parent
SAES = (
    "mini",
    "maia3-mini",
    *(f"maia3-mini-mlp-{layer}" for layer in range(4)),
    *(f"maia-{elo}" for elo in range(1100, 2000, 100)),
    "maia1-joint",
)
"""The SAEs that ship, each under its model's name, the transcoders, and the joint SAE of
Maia-1's crosscoder."""


def bundled_games() -> Path:
    """Find the games that ship with maialens, which `mini` played against itself at all levels.

    Returns:
        The path of a compressed PGN file, for `Positions.from_file`.

    >>> bundled_games().name
    'games.pgn.zst'
    """
    return FOLDER / "games.pgn.zst"


def bundled_evaluations() -> Path:
    """Find Stockfish's evaluations of the bundled games' positions that have a threatened piece.

    Returns:
        The path of a file in the format of Lichess's evaluations database, for `read_evaluations`.

    >>> bundled_evaluations().name
    'threatened.jsonl.zst'
    """
    return FOLDER / "threatened.jsonl.zst"
