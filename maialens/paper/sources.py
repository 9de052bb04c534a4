"""Where the experiment's games and best moves come from."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from maialens import (
    Evaluation,
    Positions,
    Stockfish,
    bundled_evaluations,
    bundled_games,
    read_evaluations,
)
from maialens.files import PathLike, sample_digest


class Sources:
    """Whatever is missing is an error at once, before any long work."""

    def __init__(
        self,
        games: Sequence[PathLike],
        evals: PathLike | None,
        read_options: Mapping[str, Any],
        engine_depth: int = 8,
    ) -> None:
        self.games = [Path(path).expanduser() for path in games or [bundled_games()]]
        evals = evals or (None if games else bundled_evaluations())
        self.read_options = {"filter": "default", "balance": False, **read_options}
        for path in filter(None, [*self.games, evals]):
            if not Path(path).expanduser().is_file():
                raise FileNotFoundError(f"There is no file {path}.")
        try:
            self.best_moves = Path(evals).expanduser() if evals else Stockfish(depth=engine_depth)
        except FileNotFoundError as error:
            message = f"Best moves for these games need --evals or an engine. {error}"
            raise FileNotFoundError(message) from None

    def stream(self, max_positions: int) -> Iterator[Positions]:
        return Positions.stream(
            self.games, max_positions=max_positions, progress=False, **self.read_options
        )

    def evaluate(self, positions: Positions) -> Sequence[Evaluation | None]:
        if isinstance(self.best_moves, Path):
            return read_evaluations(self.best_moves, positions)
        return self.best_moves.evaluate(positions, progress=False)

    def names(self) -> dict[str, str]:
        """For the reader of a report."""
        bundled = {
            bundled_games(): "the bundled games, which mini played against itself",
            bundled_evaluations(): "the bundled Stockfish evaluations",
        }

        def name(source: Path | Stockfish) -> str:
            return bundled.get(source, source.name) if isinstance(source, Path) else str(source)

        return {"games": ", ".join(map(name, self.games)), "best_moves": name(self.best_moves)}

    def identity(self) -> dict[str, Any]:
        """For telling whether a run folder was made from the same."""
        best_moves = self.best_moves
        return {
            "games": [sample_digest(path) for path in self.games],
            "best_moves": sample_digest(best_moves)
            if isinstance(best_moves, Path)
            else str(best_moves),
            **self.read_options,
        }
