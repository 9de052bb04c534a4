"""The explorer's questions, and their answers as JSON. The server and the widget both ask here."""

import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import chess
import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError

import maialens as ml
from maialens.data import SAES
from maialens.explorer.names import KeptNames
from maialens.explorer.view import Count, View, view_of_game
from maialens.hooks.model import HookedModel

Answer = dict[str, Any]
LONGEST_PASTE = 100_000
N_MOVES, N_LISTED, N_GAMES, N_FOR_FEATURES = 5, 8, 100, 1500


class Question(BaseModel):
    view: View = View()
    text: Annotated[str, Field(max_length=LONGEST_PASTE)] = ""
    feature: Count = 0


class Session:
    """A model, perhaps an SAE and transcoders, and positions to start from and to search."""

    def __init__(
        self,
        model: HookedModel[Any, Any],
        sae: Any = None,
        positions: ml.Positions | None = None,
        transcoders: Sequence[Any] | None = None,
        loading: Sequence[str] = (),
    ) -> None:
        """`loading` is the Python that gives `model` and `sae`, as far as that is known."""
        if not isinstance(model, ml.ChessModel):
            raise ValueError(f"The explorer is for chess models, and {model.name} is not one.")
        if positions is not None and not (isinstance(positions, ml.Positions) and len(positions)):
            raise ValueError("Give some Positions, such as Positions.from_fens(fen, elo=1500).")
        self.loading = list(loading)
        if sae is None and model.name in SAES:
            sae = ml.load_sae(model.name, model.device)
            self.loading += [f"sae = ml.load_sae({model.name!r})"]
        if transcoders is None:
            shipped = (name for name in SAES if name.startswith(f"{model.name}-mlp-"))
            transcoders = [ml.load_sae(name, model.device) for name in shipped]
        self.model, self.sae, self.transcoders, self.given = model, sae, transcoders, positions
        self._catalogue: Any = None
        self._building = threading.Lock()
        if sae is not None:
            # An SAE of another model is refused now, and not at the first click.
            ml.feature_activations(model, sae, View().position())
            self._kept = KeptNames(sae)

    @property
    def start(self) -> View:
        return View() if self.given is None else View(**view_of_game(self.given))

    def answer(self, kind: str, question: object) -> Answer:
        """What the page should show, or under `error` a message for the user."""
        if kind not in _ANSWERS:
            return {"error": f"The explorer cannot answer {kind!r}."}
        try:
            with torch.no_grad():
                return _ANSWERS[kind](self, Question.model_validate(question))
        except ValidationError as error:
            first = error.errors()[0]
            return {"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}."}
        except (ValueError, LookupError, OSError, MemoryError) as error:
            return {"error": str(error.args[0] if isinstance(error, KeyError) else error)}

    def edits(self, view: View) -> list[ml.Edit]:
        return [one.edit(self.sae) for one in view.edits]

    def about(self, _: Question) -> Answer:
        cfg, given = self.model.cfg, self.given
        of_sae = None if self.sae is None else self.sae.cfg.metadata
        firsts: Any = [] if given is None else np.sort(np.unique(given.game, return_index=True)[1])
        return {
            "model": self.model.name,
            "takes_ratings": self.model.takes_ratings,
            "n_layers": cfg.n_layers,
            "n_heads": getattr(cfg, "n_heads", 0),
            "sae": None if of_sae is None else of_sae.hook_name,
            "sae_on_squares": self._sae_on_squares,
            "feature_scale": None if of_sae is None else 6 * (of_sae.spread or 1),
            "longest_paste": LONGEST_PASTE,
            "start": self.start.model_dump(),
            "games": [view_of_game(given[row : row + 1000]) for row in firsts[:N_GAMES]]
            if given
            else [],
        }

    def position(self, question: Question) -> Answer:
        """What must repaint at once: the board, and the likeliest moves with and without edits."""
        view = question.view
        board, line = view.line()
        legal = {move.uci(): board.san(move) for move in board.legal_moves}
        found: Answer = {"fen": board.fen(), "line": line, "legal": legal, "moves": []}
        if not legal:
            return found | {"over": "Checkmate." if board.is_check() else "Stalemate."}
        position = ml.Positions.from_fens(board, *view.ratings(board))
        outputs = {"plain": self.model(position)}
        outputs |= (
            {"steered": ml.steer(self.model, position, self.edits(view))} if view.edits else {}
        )
        probs = {name: out.top_moves(None)[0] for name, out in outputs.items()}
        listed = [move for own in probs.values() for move in list(own)[:N_MOVES]]
        listed += [view.move] if view.move in legal else []
        return found | {
            "moves": [
                {"uci": m} | {name: own[m] for name, own in probs.items()}
                for m in dict.fromkeys(listed)
            ],
            "win": {name: out.win_prob.item() for name, out in outputs.items()},
            "in_opening": bool(position.in_opening[0]) and isinstance(self.model, ml.HookedMaia),
            "code": view.code(self.loading),
        }

    def curves(self, question: Question) -> Answer:
        view, position = question.view, question.view.position()
        elos, is_even = list(ml.LEVEL_ELOS), view.white_elo == view.black_elo
        rated = position[[0] * len(elos)].with_elo(
            elos, None if is_even else position.opponent_elo[0]
        )
        by_elo = ml.steer(self.model, rated, self.edits(view)).top_moves(None, san=True)
        moves = sorted(by_elo[0], key=lambda move: -max(probs[move] for probs in by_elo))[:N_MOVES]
        found = {"elos": elos, "both": is_even, "top": [next(iter(probs)) for probs in by_elo]}
        found |= {"curves": {move: [probs[move] for probs in by_elo] for move in moves}}
        if view.edits:
            like = ml.plays_like(self.model, position, self.edits(view))
            found |= {"plays_like": {"elo": like.elo, "kl": like.kl, "before": like.unedited_kl}}
        return found

    def why(self, question: Question) -> Answer:
        position, move = self._move_of(question.view)
        if position.legal_mask().sum() == 1:
            raise ValueError("This is the only legal move, so there is nothing to explain.")
        metric, model = ml.metrics.log_odds(move), self.model
        found: Answer = {"move": move, "san": position.san(move)[0]}
        found["squares"] = _cells(ml.removal_saliency(model, position, metric))
        if model.cfg.n_layers:
            found["heads"] = _cells(
                ml.ablate(model, position, "z", metric=metric, how="zero").change(), -1
            )
        if self.sae is not None and (active := list(self._active(position, None, 3 * N_LISTED))):
            lost = ml.ablate(model, position, self.sae, {"feature": active}, metric, how="zero")
            found["features"] = self._named(_cells(lost.change(), -1))
        if model.takes_ratings and model.precision == "fp32" and not model.acts_to_saes:
            explanation = ml.explain_rating(model, position, move)
            found["rating"] = {"total": explanation.total.mean().item()}
            found["rating"] |= {unit: _cells(explanation.by(unit)) for unit in ("head", "square")}
        return found

    def graph(self, question: Question) -> Answer:
        position, move = self._move_of(question.view)
        graph = ml.trace(self.model, self.transcoders, position, move, examples=self._sample(300))
        with tempfile.TemporaryDirectory() as folder:
            return {"page": graph.save_html(Path(folder, "graph.html")).read_text(encoding="utf-8")}

    def square(self, question: Question) -> Answer:
        position, square, model = question.view.position(), question.view.square, self.model
        if square is None:
            return {}
        if self._sae_on_squares:
            found: Answer = {"features": self._named(self._active(position, square, N_LISTED))}
        else:
            hook = (
                "cnn.hook_out" if "cnn.hook_out" in model.hook_dict else model.residual_streams[-1]
            )
            values = ml.feature_activations(model, hook, position, by_place=True)[0]
            found = {"hook": hook, "units": _largest(values[chess.parse_square(square)], N_LISTED)}
        if model.cfg.n_layers and model.point(("pattern", 0)).axes["query"].squares:
            scores = ml.attention_by_source(model, position).mean().sel(query=square).sum("part")
            found["attention"] = (
                torch.tensor(scores.to_numpy()).softmax(-1).numpy().round(3).tolist()
            )
        return found

    def active(self, question: Question) -> Answer:
        return {"features": self._named(self._active(question.view.position(), None, N_LISTED))}

    def index(self, _: Question) -> Answer:
        """A short row for every feature, for the page to search."""
        catalogue, names = self._features(), ml.feature_names(self.sae)
        named = [replace(one, name=names.get(i, "")) for i, one in enumerate(catalogue.features)]
        return replace(catalogue, features=named).index()

    def feature(self, question: Question) -> Answer:
        ml.feature_direction(self._needed_sae, question.feature)
        summary = asdict(self._features().features[question.feature])
        summary["name"] = ml.feature_names(self.sae).get(question.feature, "")
        return {"summary": summary, "counts": self._features().n_examples}

    def rename(self, question: Question) -> Answer:
        ml.feature_direction(self._needed_sae, question.feature)
        if len(name := question.text.strip()) > 200:
            raise ValueError("A name may have at most 200 characters.")
        self._kept.set(question.feature, name)
        return {"kept_in": str(self._kept.path)}

    def paste(self, question: Question) -> Answer:
        """A FEN, or the first game of a PGN, as a change to the view."""
        text = question.text.strip()
        if text.count("/") == 7 and "[" not in text and "\n" not in text:
            return {
                "fen": ml.Positions.from_fens(text, 1500).fens[0],
                "moves": [],
                "ply": 0,
                "title": "",
            }
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            (path := Path(folder, "pasted.pgn")).write_text(
                text, encoding="utf-8", errors="replace"
            )
            game = ml.Positions.from_file(path, filter=None, elo=1500, progress=False)
        if game.report and game.report.skipped_games:
            raise ValueError(f"Not all of that could be read. {game.report}")
        return view_of_game(game)

    @property
    def _needed_sae(self) -> Any:
        if self.sae is None:
            raise ValueError("The explorer has no SAE. Start it with one, to see features.")
        return self.sae

    @property
    def _sae_on_squares(self) -> bool:
        if self.sae is None or self.sae.cfg.metadata.pooled:
            return False
        return "square" in self.model.point(self.sae.cfg.metadata.hook_name).axes

    def _move_of(self, view: View) -> tuple[ml.Positions, str]:
        position = view.position()
        return position, view.move or self.model(position).top_move[0]

    def _active(self, position: ml.Positions, square: str | None, n: int) -> dict[int, float]:
        by_place = square is not None
        values = ml.feature_activations(self.model, self._needed_sae, position, by_place=by_place)[
            0
        ]
        return _largest(values[chess.parse_square(square)] if square else values, n)

    def _named(self, values: dict[Any, float]) -> list[Answer]:
        names = ml.feature_names(self.sae)
        return [
            {"id": int(f), "name": names.get(int(f), ""), "value": x} for f, x in values.items()
        ]

    def _sample(self, n: int) -> ml.Positions:
        """Of the user's positions if they are enough to search, and else of the bundled games."""
        pool = self.given
        if pool is None or len(pool) < 200:
            pool = ml.Positions.from_file(ml.bundled_games(), max_positions=7 * n, progress=False)
        return pool[np.random.default_rng(0).permutation(len(pool))[:n]]

    def _features(self) -> Any:
        with self._building:
            if self._catalogue is None:
                sample = self._sample(N_FOR_FEATURES)
                self._catalogue = ml.feature_catalogue(self.model, self._needed_sae, sample)
        return self._catalogue


def _largest(values: torch.Tensor, n: int) -> dict[int, float]:
    top = values.topk(min(n, len(values)))
    return {i: x for i, x in zip(top.indices.tolist(), top.values.tolist(), strict=True) if x > 0}


def _cells(result: ml.Result, sign: int = 1) -> dict[str, float]:
    """The cells that are defined, with labels such as "e4" or, for a layer and a head, "0.3"."""
    means = result.mean().to_series().dropna().items()
    return {".".join(map(str, np.atleast_1d(label))): sign * mean for label, mean in means}


_ANSWERS: dict[str, Callable[[Session, Question], Answer]] = {
    method.__name__: method
    for method in (
        *(Session.about, Session.position, Session.curves, Session.why, Session.graph),
        *(Session.square, Session.active, Session.index, Session.feature, Session.rename),
        Session.paste,
    )
}
