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
from maialens.files import PathLike, cache_folder, sample_digest

_BUNDLED_UNIFORM = bundled_evaluations().with_name("uniform.jsonl.zst")


def maia1_files(folder: PathLike | None) -> dict[int, Path]:
    """The nine networks by level: in a folder, or if all have been downloaded before. Else none."""
    root = Path(folder).expanduser() if folder else cache_folder() / "models"
    files = {level: root / f"maia-{1000 + 100 * level}.pb.gz" for level in range(1, 10)}
    missing = [path for path in files.values() if not path.is_file()]
    if folder and missing:
        raise FileNotFoundError(f"There is no file {missing[0]}.")
    return {} if missing else files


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
            self.games,
            max_positions=max_positions,
            interleave=True,
            progress=False,
            **self.read_options,
        )

    def evaluate(self, positions: Positions, uniform: bool = False) -> Sequence[Evaluation | None]:
        if uniform and self._is_bundled:
            return read_evaluations(_BUNDLED_UNIFORM, positions)
        if isinstance(self.best_moves, Path):
            return read_evaluations(self.best_moves, positions)
        return self.best_moves.evaluate(positions, progress=uniform)

    @property
    def answers_quickly(self) -> bool:
        return not isinstance(self.best_moves, Path) or self.best_moves.stat().st_size < 2**22

    def uniform_sample(self) -> Positions | None:
        """Of the bundled games, only this one has evaluations."""
        return (
            Positions.from_file(_BUNDLED_UNIFORM, elo=1500, progress=False)
            if self._is_bundled
            else None
        )

    @property
    def _is_bundled(self) -> bool:
        return (self.games, self.best_moves) == ([bundled_games()], bundled_evaluations())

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
