"""Stockfish's evaluations, asked for once and then kept."""

import os
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import chess
import chess.engine
import psutil

from maialens.board.evaluations import Evaluation, EvaluationRecord, Line
from maialens.board.positions import Positions
from maialens.files import PathLike, cache_folder, read_json, write_json
from maialens.progress import progress_bar

_POSITIONS_PER_FILE = 500


class Stockfish:
    """Stockfish's evaluations of positions, which are kept on disk once they have been computed.

    Each position is searched afresh on one thread, so an answer depends on nothing else.

    Args:
        path: The program. By default it is `$STOCKFISH`, or else `stockfish` on the PATH or in
            `/usr/games`.
        depth: The search depth, in plies.
        n_lines: How many of the best moves to score in each position.
    """

    def __init__(self, path: PathLike | None = None, *, depth: int = 8, n_lines: int = 4) -> None:
        given = path or os.environ.get("STOCKFISH")
        found = (
            shutil.which(given)
            if given
            else shutil.which("stockfish") or shutil.which("/usr/games/stockfish")
        )
        if not found:
            raise FileNotFoundError(
                f"Stockfish was not found{f' at {given}' if given else ''}. Install it with "
                "`sudo apt-get install stockfish` or `brew install stockfish`, or set $STOCKFISH "
                "to the program."
            )
        self.path, self.depth, self.n_lines = str(found), depth, n_lines
        self._known: dict[str, EvaluationRecord] = {}
        self._files_read: set[Path] = set()
        try:
            with self._start() as engine:
                self.name = engine.id["name"]
        except (chess.engine.EngineError, TimeoutError) as error:
            raise OSError(f"{self.path} does not answer as a UCI engine ({error}).") from error

    def __str__(self) -> str:
        return f"{self.name}, depth {self.depth}, {self.n_lines} lines"

    @property
    def cache(self) -> Path:
        """The folder that holds the answers of this version of Stockfish with these settings."""
        return cache_folder() / "engine" / re.sub(r"[^\w.]+", "-", str(self).lower())

    def evaluate(self, positions: Positions, *, progress: bool = True) -> list[Evaluation]:
        """Score the best moves of each position, searching only those that are not in the cache.

        Args:
            positions: The positions. Their ratings, counters and histories do not matter.
            progress: Show a progress bar once the search has proved to be long.

        Returns:
            An `Evaluation` for each position.
        """
        return [
            Evaluation.from_record(record) for record in self.records(positions, progress=progress)
        ]

    def records(self, positions: Positions, *, progress: bool = True) -> list[EvaluationRecord]:
        """Give what `evaluate` finds in the format of Lichess's evaluations database.

        Args:
            positions: The positions. Their ratings, counters and histories do not matter.
            progress: Show a progress bar once the search has proved to be long.

        Returns:
            A record for each position, ready for `json.dumps`, with only each line's first move.
        """
        keys = positions.epds
        known = self._cached()
        missing = [key for key in dict.fromkeys(keys) if key not in known]
        if not missing:
            return [known[key] for key in keys]
        n_engines = min(len(missing), psutil.cpu_count(logical=False) or 1)
        with ExitStack() as stack:
            bar = stack.enter_context(
                progress_bar("Asking Stockfish", len(missing), "position", show=progress)
            )
            pool = stack.enter_context(ThreadPoolExecutor(n_engines))
            idle: SimpleQueue[chess.engine.SimpleEngine] = SimpleQueue()
            for _ in range(n_engines):
                idle.put(stack.enter_context(self._start()))

            def ask(key: str) -> EvaluationRecord:
                engine = idle.get()
                try:
                    return self._analyse(engine, key)
                finally:
                    idle.put(engine)
                    bar.update()

            for start in range(0, len(missing), _POSITIONS_PER_FILE):
                answers = list(pool.map(ask, missing[start : start + _POSITIONS_PER_FILE]))
                # A file of its own for each lot: no run can spoil what another has stored.
                write_json(
                    self.cache / f"{uuid.uuid4().hex}.json",
                    {"engine": str(self), "records": answers},
                )
                known |= {answer["fen"]: answer for answer in answers}
        return [known[key] for key in keys]

    def _cached(self) -> dict[str, EvaluationRecord]:
        for path in set(self.cache.glob("*.json")) - self._files_read:
            self._known |= {record["fen"]: record for record in read_json(path)["records"]}
            self._files_read.add(path)
        return self._known

    def _start(self) -> chess.engine.SimpleEngine:
        return chess.engine.SimpleEngine.popen_uci(self.path)

    def _analyse(self, engine: chess.engine.SimpleEngine, key: str) -> EvaluationRecord:
        # A new `game` clears the hash table, whose contents would change the scores.
        board, limit = chess.Board(key), chess.engine.Limit(depth=self.depth)
        lines = engine.analyse(board, limit, multipv=self.n_lines, game=object())
        pvs = []
        for line in lines:
            score = line["score"].white()
            move = board.uci(line["pv"][0], chess960=True)
            if (mate := score.mate()) is not None:
                pvs.append(Line(mate=mate, line=move))
            else:
                pvs.append(Line(cp=score.score(mate_score=0), line=move))
        return {
            "fen": key,
            "evals": [{"pvs": pvs, "knodes": lines[0]["nodes"] // 1000, "depth": self.depth}],
        }
