"""The explorer's questions, and their answers as JSON. The server and the widget both ask here.

Each answer is a small piece of work, so the page can drop those that are no longer wanted.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Annotated, Any

import chess
import torch
from jaxtyping import Float
from pydantic import Base64Bytes, BaseModel, Field, ValidationError
from torch import Tensor

import maialens as ml
from maialens.explorer import activity, reading, rules, why
from maialens.explorer.network import Network, Search
from maialens.explorer.view import SUFFIXES, Count, View

Answer = dict[str, Any]
LARGEST_INPUT = 2_000_000
SLIDER_ELOS = range(600, 2601, 100)
N_LISTED, FEWEST_TO_SEARCH = 8, 200

ANSWERS: dict[str, Callable[["Session", "Question"], Answer]] = {}


def _answer(method: Callable[["Session", "Question"], Answer]) -> Any:
    """Let the page ask for a method, by its name."""
    ANSWERS[method.__name__] = method
    return method


class Question(BaseModel):
    view: View = View()
    text: Annotated[str, Field(max_length=LARGEST_INPUT)] = ""
    feature: Count = 0
    part: tuple[why.Kind, str] = ("head", "0.0")
    file: Base64Bytes | None = None
    ending: Annotated[str, Field(pattern=r"^\.[a-z]{3,7}(\.(zst|gz|bz2))?$")] = ".pgn"


class Session:
    """One or two networks, and positions to start from and to search."""

    def __init__(
        self,
        model: Any,
        sae: Any = None,
        positions: ml.Positions | None = None,
        transcoders: Sequence[Any] | None = None,
        *,
        loading: Sequence[str] = (),
        command: str = "",
        search: Search | None = None,
        n_searched: int | None = None,
    ) -> None:
        """The first four arguments are those of `explore`.

        Args:
            loading: The Python that gives the models and the SAEs, as far as that is known.
            command: The command that starts this explorer again, if there is one.
            search: Reads the positions in which to find the features' top boards. By default
                those are `positions`. If they are too few, they are the bundled games.
            n_searched: How many of those to search.
        """
        models, saes = _listed(model), _listed(sae)
        saes = [None] * len(models) if sae is None else saes
        if len(models) not in (1, 2) or len(saes) != len(models):
            raise ValueError(
                "The explorer shows one network or two, with no SAEs or with one for each. It was "
                f"given {len(models)} and {len(saes)}."
            )
        if positions is not None and not (isinstance(positions, ml.Positions) and len(positions)):
            raise ValueError("Give some Positions, such as Positions.from_fens(fen, elo=1500).")
        self.networks = list(map(Network, models, saes, [transcoders, None]))
        self._games = [] if positions is None else reading.games_in(positions)
        self._loading = list(loading) + [
            f"sae{n} = ml.load_sae({one.model.name!r})"
            for one, n in zip(self.networks, SUFFIXES, strict=False)
            if one.has_bundled_sae
        ]
        self._command, self._n_searched = command, n_searched
        self._is_searching_own = positions is not None and len(positions) >= FEWEST_TO_SEARCH
        own = search or (lambda n: positions[:n])  # type: ignore[index]
        self._search = cache(own if self._is_searching_own else _bundled_positions)

    @property
    def start(self) -> View:
        if not self._games:
            return View()
        game, ply = self._games[0]
        other_elo = 1000 if game.white_elo + game.black_elo > 3000 else 2000
        line = game.model_dump(exclude={"title"})
        return View(**line, ply=ply, game=game, other_elo=other_elo)

    def answer(self, kind: str, question: object) -> Answer:
        """What the page should show, or under `error` a message for the user."""
        if kind not in ANSWERS:
            return {"error": f"The explorer cannot answer {kind!r}."}
        try:
            with torch.no_grad():
                return ANSWERS[kind](self, Question.model_validate(question))
        except ValidationError as error:
            first = error.errors()[0]
            return {"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}."}
        except (ValueError, LookupError, OSError, MemoryError) as error:
            return {"error": str(error.args[0] if isinstance(error, KeyError) else error)}

    def edits(self, view: View, network: int) -> list[ml.Edit]:
        return [one.edit(self.networks[network].sae) for one in view.edits_of(network)]

    # These run no network.

    @_answer
    def about(self, _: Question) -> Answer:
        return {
            "networks": [network.about() for network in self.networks],
            "shares_features": self._shares_features,
            "command": self._command,
            "largest_input": LARGEST_INPUT,
            "slider": [SLIDER_ELOS[0], SLIDER_ELOS[-1]],
            "start": self.start.model_dump(mode="json"),
            "games": [game.model_dump() for game, _ in self._games],
        }

    @_answer
    def checked(self, question: Question) -> Answer:
        """A view from outside, such as a link's, with all its fields."""
        view = question.view
        for line in filter(None, [view, view.game, *view.variations]):
            line.after(len(line.moves))
        view.ply = min(view.ply, len(view.moves))
        view.left_at = min(view.left_at, len(view.game.moves) if view.game else 0)
        view.network = view.network if len(self.networks) > 1 else 0
        return {"view": view.model_dump(mode="json")}

    @_answer
    def board(self, question: Question) -> Answer:
        view = question.view
        return rules.described(view.board()) | {"with_history": view.text(view.ply)}

    @_answer
    def line(self, question: Question) -> Answer:
        moves = question.view.after(len(question.view.moves)).move_stack
        board = question.view.after(0)
        return {"moves": [(rules.numbered(board, ""), board.san_and_push(move)) for move in moves]}

    @_answer
    def read(self, question: Question) -> Answer:
        if question.file is not None:
            return reading.read_file(question.file, question.ending)
        return reading.read_text(question.text, question.view.board())

    @_answer
    def code(self, question: Question) -> Answer:
        return {"code": question.view.code(self._loading, len(self.networks))}

    @_answer
    def names(self, question: Question) -> Answer:
        network = self._network(question)
        typed = network.names.typed() if network.sae is not None else []
        return {"names": dict(ml.feature_names(network.needed_sae)), "typed": typed}

    @_answer
    def rename(self, question: Question) -> Answer:
        (network := self._network(question)).check_feature(question.feature)
        if len(name := question.text.strip()) > 200:
            raise ValueError("A name may have at most 200 characters.")
        for one in self.networks if self._shares_features else [network]:
            one.names.set(question.feature, name)
        return {"kept_in": str(network.names.path)}

    @_answer
    def index(self, question: Question) -> Answer:
        """A short row for every feature, for the page to search."""
        if (catalogue := self._catalogue(question)) is None:
            return {"pending": True}
        source = "your games" if self._is_searching_own else "the bundled games"
        searched = f"{catalogue.made_by['n_positions']:,} positions of {source}"
        return catalogue.index() | {"searched": searched}

    @_answer
    def card(self, question: Question) -> Answer:
        self._network(question).check_feature(question.feature)
        if (catalogue := self._catalogue(question)) is None:
            return {"pending": True}
        return asdict(catalogue.features[question.feature])

    # These are about the moves.

    @_answer
    def moves(self, question: Question) -> Answer:
        """A column for each network, and another for each that is edited."""
        view, position, columns = question.view, question.view.position(), []
        for index, network in enumerate(self.networks):
            edited = [self.edits(view, index)] if view.edits_of(index) else []
            for edits in [[], *edited]:
                out = ml.steer(network.model, position, edits)
                found = {"probs": out.top_moves(None)[0], "win": out.win_prob.item()}
                columns.append(found | {"network": index, "is_edited": bool(edits)})
        know_openings = all(network.model.knows_openings for network in self.networks)
        return rules.described(view.board()) | {
            "columns": columns,
            "in_opening": bool(position.in_opening[0]) and not know_openings,
        }

    @_answer
    def curves(self, question: Question) -> Answer:
        view, network = question.view, self._network(question)
        position, edits = view.position(), self.edits(view, view.network)
        # With the sliders' own rating among them, the curves agree with the list of moves.
        elos = sorted({*SLIDER_ELOS[:: 1 + network.is_large], int(position.elo[0])})
        by_elo = ml.steer(network.model, view.at_ratings(elos), edits).top_moves(None, san=True)
        found: Answer = {"elos": elos, "top": [next(iter(probs)) for probs in by_elo]}
        found |= {"curves": {move: [probs[move] for probs in by_elo] for move in by_elo[0]}}
        if edits:
            like = ml.plays_like(network.model, position, edits)
            found |= {"plays_like": {"elo": like.elo, "kl": like.kl, "before": like.unedited_kl}}
        return found

    @_answer
    def strip(self, question: Question) -> Answer:
        """For each position from `ply` on, the unedited top moves of two networks or ratings."""
        view = question.view
        played, plies = view.moves[view.ply :], range(view.ply, len(view.moves))
        if not played:
            raise ValueError("There are no further moves to compare.")
        elos, opponent_elos = zip(*(view.ratings(view.after(ply)) for ply in plies), strict=True)
        positions = ml.Positions.from_fens(list(map(view.text, plies)), elos, opponent_elos)
        first, *others = (network.model for network in self.networks)
        outputs = [model(positions) for model in (first, *others)]
        if not others and first.takes_ratings:
            outputs.append(first(positions.with_elo(view.other_elo)))
        tops = zip(*(positions.san(out.top_move) for out in outputs), strict=True)
        rows = zip(outputs[0].prob(played).tolist(), tops, strict=True)
        return {"plies": [{"played": prob, "top": top} for prob, top in rows]}

    # These are about what happens within a network.

    @_answer
    def why(self, question: Question) -> Answer:
        """With two small networks, `beside` has the effects of the same parts in the other one."""
        network, position, move = self._explained(question)
        found, other = (
            why.effects(network, position, move),
            self.networks[question.view.network - 1],
        )
        if other is network or network.is_large or other.is_large:
            return found
        features = found["effects"].get("feature", ()) if self._shares_features else ()
        return found | {"beside": why.removals(other, position, move, features)}

    @_answer
    def without(self, question: Question) -> Answer:
        return {"log_odds": why.log_odds_without(*self._explained(question), *question.part)}

    @_answer
    def rating(self, question: Question) -> Answer:
        network, _, move = self._explained(question)
        elos = [ml.LEVEL_ELOS[0], ml.LEVEL_ELOS[-1]]
        return why.rating_effects(network, question.view.at_ratings(elos), move) | {"elos": elos}

    @_answer
    def graph(self, question: Question) -> Answer:
        network, position, move = self._explained(question)
        return why.graph_files(network, position, move, network.examples(self._search))

    @_answer
    def square(self, question: Question) -> Answer:
        view, network = question.view, self._network(question)
        if view.square is None:
            raise ValueError("Click a square to see what is active on it.")
        asked = network, view.position(), self.edits(view, view.network), view.square
        found: Answer = {"attention": activity.attention(*asked)}
        if network.sae_on_squares:
            return found | {"features": self._active(view, view.square)}
        hook, values = activity.channels(*asked)
        return found | {"hook": hook, "channels": [(i, values[i].item()) for i in _top(values)]}

    @_answer
    def active(self, question: Question) -> Answer:
        return {"features": self._active(question.view, None)}

    @_answer
    def activation(self, question: Question) -> Answer:
        """One feature's unedited values, by square or as one, in each network that has it."""
        position, feature = question.view.position(), question.feature
        self._network(question).check_feature(feature)
        values = {
            i: activity.features(self.networks[i], position, [])[:, feature].tolist()
            for i in self._with_same_features(question.view.network)
        }
        return {"values": values}

    def _active(self, view: View, square: str | None) -> list[Answer]:
        """Tables of features: one for each network, or one for both if they share their features.
        A row's values are all from one square, so that they can be compared."""
        position, tables = view.position(), []
        having = [
            index
            for index, one in enumerate(self.networks)
            if (one.sae_on_squares if square else one.sae is not None)
        ]
        for group in [having] if self._shares_features else [[index] for index in having]:
            each = [
                activity.features(self.networks[i], position, self.edits(view, i)) for i in group
            ]
            values = torch.stack(each, dim=-1)
            if square:
                values = values[[chess.parse_square(square)]]
            strongest, gaps = values.amax(-1), (values[..., -1] - values[..., 0]).abs()
            rows = {"strongest": _rows(values, strongest), "differing": _rows(values, gaps)}
            tables.append({"networks": group} | rows)
        return tables

    @property
    def _shares_features(self) -> bool:
        """Whether a feature's number means the same in two networks, as in a crosscoder's SAEs."""
        first, *others = (network.crosscoder for network in self.networks)
        return first is not None and others == [first]

    def _with_same_features(self, network: int) -> list[int]:
        return [0, 1] if self._shares_features else [network]

    def _network(self, question: Question) -> Network:
        if question.view.network >= len(self.networks):
            raise ValueError("This view is of a second network, and the explorer has one.")
        return self.networks[question.view.network]

    def _catalogue(self, question: Question) -> Any:
        return self._network(question).catalogue(self._search, self._n_searched)

    def _explained(self, question: Question) -> tuple[Network, ml.Positions, str]:
        network, position = self._network(question), question.view.position()
        if position.legal_mask().sum() == 1:
            raise ValueError("This is the only legal move, so there is nothing to explain.")
        return network, position, question.view.move or network.model(position).top_move[0]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [given]


def _bundled_positions(n: int) -> ml.Positions:
    return ml.Positions.from_file(ml.bundled_games(), max_positions=n, progress=False)


def _rows(
    values: Float[Tensor, "place feature network"], scores: Float[Tensor, "place feature"]
) -> list[Answer]:
    """The features that score highest, each where it does."""
    highest, places = scores.max(0)
    names = chess.SQUARE_NAMES if len(values) > 1 else [None]
    return [
        {"feature": i, "square": names[places[i]], "values": values[places[i], i].tolist()}
        for i in _top(highest)
    ]


def _top(values: Tensor) -> list[int]:
    """The indices of the largest values that are above 0."""
    return [i for i in values.argsort(descending=True)[:N_LISTED].tolist() if values[i] > 0]
