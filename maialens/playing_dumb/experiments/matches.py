"""Does it play better? Whole games against the plain model at level 0.

A player that has a remedy uses it for whichever concept holds, or of several for the one with the
most training cases. Nothing tells it whether that concept matters in the position.
"""

from dataclasses import dataclass

import numpy as np

import maialens as ml
from maialens.playing_dumb.cases import CONCEPTS
from maialens.playing_dumb.remedies import NONE, Moves, Remedy
from maialens.playing_dumb.study import Study
from maialens.reports import Numbers, across_repeats

WEAK, STRONG = ml.LEVEL_ELOS[0], ml.LEVEL_ELOS[-1]
_LATEST_OPENING = 20
"""In plies."""


@dataclass(frozen=True, kw_only=True)
class WithRemedy(ml.Player):
    """A player that uses a remedy for the first of some concepts that holds."""

    remedy: Remedy
    concepts: np.ndarray

    @property
    def name(self) -> str:
        """That of the plain player, and more."""
        return f"{super().name}, with a remedy"

    def moves(self, positions: ml.Positions) -> Moves:
        """Returns the top moves under the remedy."""
        holds = ml.label_concepts(positions, [CONCEPTS[concept] for concept in self.concepts])
        return self.remedy(positions, np.where(holds.any(1), self.concepts[holds.argmax(1)], NONE))


def run(study: Study) -> Numbers:
    """Returns each player's difference in rating from level 0. The games go to `games/`."""
    model, openings = study.model, _openings(study)
    (folder := study.folder / "games").mkdir(exist_ok=True)

    def against_level_0(name: str, player: ml.Player) -> Numbers:
        match = ml.play_match(
            player, ml.Player(model, WEAK), openings, max_plies=study.settings.max_plies
        )
        (folder / f"{name}.pgn").write_text(match.pgn, encoding="utf-8")
        found = match.rating_difference
        sign = (found["low"] > 0) - (found["high"] < 0)
        return {"elo": found | {"sign": sign}, "score": match.score.estimate()}

    def using(remedy: Remedy) -> ml.Player:
        return WithRemedy(model, WEAK, remedy=remedy, concepts=study.concepts)

    players = {
        "strong": ml.Player(model, STRONG),
        "tuned": using(study.heads.own),
        "shared": ml.Player(study.heads.for_all, WEAK),
    }
    steered = [
        against_level_0(f"steered-{i}", using(one.own)) for i, one in enumerate(study.steerings)
    ]
    found = {name: against_level_0(name, player) for name, player in players.items()}
    return {"players": found | {"steered": across_repeats(steered)}, "n_games": 2 * len(openings)}


def _openings(study: Study) -> ml.Positions:
    """An early position from each of some held-out games, all different."""
    found = study.samples.held_out[study.samples.held_out.ply <= _LATEST_OPENING]
    for key in ("game", "epds"):
        found = found[np.sort(np.unique(getattr(found, key), return_index=True)[1])]
    return found[: study.settings.n_openings]


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
