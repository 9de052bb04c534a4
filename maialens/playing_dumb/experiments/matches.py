"""Does it play better? Whole games against the plain model at level 0.

A player that has a remedy uses it for whichever concept holds, or of several for the one with the
most training cases. Nothing tells it whether that concept matters in the position.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logit

import maialens as ml
from maialens.playing_dumb.remedies import Moves, Remedy, first_holding, unedited
from maialens.playing_dumb.study import Study
from maialens.reports import Numbers, across_repeats
from maialens.reports.chess_study.samples import one_of_each_game

WEAK, STRONG = ml.LEVEL_ELOS[0], ml.LEVEL_ELOS[-1]
_LATEST_OPENING = 20
"""The greatest number of plies in an opening."""


@dataclass(frozen=True, kw_only=True)
class WithRemedy(ml.Player):
    """A player that sees bare boards, on which the remedies were fitted."""

    label: str
    remedy: Remedy
    concepts: list[int]

    @property
    def name(self) -> str:
        """The plain player's name, followed by the label."""
        return f"{super().name}, {self.label}"

    def moves(self, positions: ml.Positions) -> Moves:
        """Returns the top moves under the remedy."""
        return self.remedy(positions.without_history(), first_holding(self.concepts, positions))


def run(study: Study) -> Numbers:
    """Returns each player's score against level 0. The games go to `games/`."""
    openings, plain = _openings(study), partial(unedited, study.model)
    (folder := study.folder / "games").mkdir(exist_ok=True)

    def player(label: str, remedy: Remedy, elo: int = WEAK) -> ml.Player:
        return WithRemedy(study.model, elo, label=label, remedy=remedy, concepts=study.concepts)

    def play(label: str, remedy: Remedy, elo: int = WEAK) -> Numbers:
        players = player(label, remedy, elo), player("plain", plain)
        match = ml.play_match(*players, openings, max_plies=study.settings.max_plies)
        (folder / f"{label}.pgn").write_text(match.pgn, encoding="utf-8")
        return {"score": match.score.estimate(), "n_adjudicated": match.n_adjudicated}

    steered = [play(f"steered-{index}", one.own) for index, one in enumerate(study.steerings)]
    found = {
        "strong": play("strong", plain, STRONG),
        "steered": across_repeats(steered, ["score"]),
        "tuned": play("tuned", study.heads.own),
        "shared": play("shared", study.heads.shared),
    }
    found["steered"]["n_adjudicated"] = np.mean([one["n_adjudicated"] for one in steered])
    for one in found.values():
        # Scores are merged before this, since one SAE's score of 100% would give infinite Elo.
        one["elo"] = {
            key: 400 / np.log(10) * logit(one["score"][key]) for key in ("mean", "low", "high")
        }
    return {"players": found, "n_games": 2 * len(openings)}


def _openings(study: Study) -> ml.Positions:
    """An early position from each of some held-out games, all different."""
    found = study.samples.held_out[study.samples.held_out.ply <= _LATEST_OPENING]
    return one_of_each_game(found)[: study.settings.n_openings]


def draw(numbers: Numbers) -> dict[str, object]:
    """Returns nothing, since the report shows these numbers in a table."""
    return {}
