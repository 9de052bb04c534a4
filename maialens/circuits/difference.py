"""Why a move's logit differs between two runs: on two boards, or at two ratings.

1. `explain` and `explain_rating` pair the positions, and fix the logit difference to explain.
2. The network is made linear between the two runs, so that any activation's change times its
   gradient is its exact share of the change in that logit difference.
3. `Explanation.by` chooses which activations to share it among: heads, squares or features. Squares
   and features get a share for their own change (`shares.py`) or, where they have not changed, for
   what the heads now do with them (`attention_shares.py`).
4. `verify` compares the largest shares with real interventions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import pandas as pd
import torch

from maialens.analysis.patching import Pair
from maialens.analysis.ratings import RatingPair, rated_pair
from maialens.analysis.sweeps import Model
from maialens.board.positions import Moves
from maialens.circuits import shares
from maialens.circuits.attention_shares import by_content
from maialens.circuits.comparison import Comparison
from maialens.circuits.logit_difference import logit_difference
from maialens.circuits.network import (
    Chess,
    Dictionaries,
    attention_layers,
    exact_call,
    head_outputs,
    listed,
    splices_of,
)
from maialens.circuits.split import OTHER, Cells, Split
from maialens.hooks.contract import Inputs
from maialens.hooks.saes import feature_names
from maialens.hooks.splice import Splice
from maialens.measure.recording import about_call
from maialens.measure.result import Result
from maialens.model.chess_model import ChessBatch, require_chess
from maialens.plumbing.cluster import Cluster

Unit = Literal["head", "square", "feature"]
Half = Literal["change", "looks_for", "writes"]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The change in a logit difference between two runs, and the ways to split it."""

    total: Result
    """The real change in each position: the clean run's logit difference less the corrupt run's.
    Of two ratings, the second is the clean one."""
    _by_head: Split
    _runs: Comparison

    def by(
        self,
        unit: Unit,
        dictionaries: Dictionaries = (),
        *,
        half: Half | None = None,
        cluster: Cluster | None = None,
    ) -> Split:
        """Split the change, so that the cells sum to it in every position.

        Args:
            unit: `"head"` counts each path for the first head on it. `"square"` and `"feature"`
                split what `half` says.
            dictionaries: For features, an SAE or a transcoder, or a list of them in different
                places. A path through several counts for the last.
            half: `"change"` gives each square or feature the effect of its own change. The other
                two are about heads whose attention changes: which content of the keys their new
                queries `"looks_for"`, and which content of the values they then `"writes"`. The
                default is `"change"`, except where nothing changes, as on Maia-2's squares between
                two ratings; it is then `"writes"`.
            cluster: A cluster from `ray_cluster`, over whose workers the positions are spread.

        Returns:
            The shares, with the axes that `patch` would give: `layer` and `head`; `square`;
            `feature`; or for a list of dictionaries `hook` and `feature`. Further labels on the
            last axis hold what belongs to no unit: `"error"`, a dictionary's error; `"biases"`, the
            rest of the keys or values; and `"other"`, the paths through no such unit. The last two
            are in a `layer` or `hook` of their own, as in `sel(layer="other", head="other")`.
            `top()` does not rank that row, so its table can go into `groups=`.
        """
        if unit not in get_args(Unit) or half not in (None, *get_args(Half)):
            raise ValueError(
                "The unit is 'head', 'square' or 'feature', and half is 'change', 'looks_for' or "
                f"'writes'. These are {unit!r} and {half!r}."
            )
        is_of_attention = half in ("looks_for", "writes")
        if bool(listed(dictionaries)) != (unit == "feature") or (
            unit == "head" and is_of_attention
        ):
            raise ValueError(
                "by('feature') needs SAEs or transcoders, and no other split takes them. "
                "by('head') takes no half= either."
            )
        if is_of_attention and not attention_layers(self._runs.call):
            raise ValueError(f"{self._runs.model.name} has no heads. Use half='change'.")
        if unit == "head":
            return self._by_head
        if unit == "square":
            return _by_square(self._runs, half, cluster)
        return _by_feature(self._runs, dictionaries, half, cluster)

    def verify(self, k: int = 10) -> pd.DataFrame:
        """Check the heads with the largest shares by patching them in the real model.

        Args:
            k: How many heads to check.

        Returns:
            What `by("head").verify(k)` gives.
        """
        return self._by_head.verify(k)

    def __repr__(self) -> str:
        mean, n = self.total.mean().item(), len(self._runs.pair.clean)
        ways = 'Split it with .by("head"), .by("square") or .by("feature", sae).'
        what = self._runs.metric.name
        return f"The change in {what} is {mean:+.3f}, over {n:,} positions. {ways}"


def explain(
    model: Model,
    clean: Inputs,
    corrupt: Inputs,
    moves: Moves,
    *,
    against: Moves | None = None,
    log_odds: bool = False,
    cluster: Cluster | None = None,
) -> Explanation:
    """Split, exactly, a move's logit in the clean positions less that in the corrupt ones.

    Args:
        model: A chess model.
        clean: The positions in which the behaviour appears.
        corrupt: For each of them, one with another board, other ratings, or both.
        moves: One move for all positions, or one for each. It must be legal in both runs.
        against: The move whose logit is taken from it. By default that is the mean logit of the
            other moves that are legal in both.
        log_odds: Split the change in the move's log-odds against those other moves instead. If
            both runs have the same legal moves, it rises exactly when the move's probability does.
        cluster: A cluster from `ray_cluster`, for the split by head, which is made at once. The
            other splits take their own.

    Returns:
        The explanation. Its `.by(...)` gives the parts, and `.verify()` checks them.

    >>> clean = ml.Positions.from_fens("4k3/8/8/3p4/4N3/8/8/4K3 w - - 0 30", elo=1500)
    >>> found = explain(model, clean, ml.remove_piece(clean, "d5"), "Nc3")
    >>> found.by("square").top(1).index.tolist()
    ['d5']
    """
    model = require_chess(model, "explain")
    settings = {"clean": clean, "corrupt": corrupt, "moves": moves, "against": against}
    about = about_call("explain", model, settings | {"log_odds": log_odds})
    batches = model.to_tokens(clean), model.to_tokens(corrupt)
    return _explanation(model, *batches, moves, against, log_odds, about, cluster)


def explain_rating(
    model: Model,
    positions: Inputs,
    moves: Moves,
    *,
    against: Moves | None = None,
    log_odds: bool = False,
    elos: RatingPair = (1000, 2000),
    cluster: Cluster | None = None,
) -> Explanation:
    """Split, exactly, what a higher rating changes about a move's logit.

    Args:
        model: A chess model that takes ratings.
        positions: The boards. Their own ratings are not used.
        moves: One move for all positions, or one for each.
        against: The move whose logit is taken from it. By default that is the mean logit of the
            other legal moves.
        log_odds: Split the change in the move's log-odds instead, as for `explain`.
        elos: Both players' rating before the change and after it. The run at the first rating is
            the corrupt one, and that at the second the clean one.
        cluster: A cluster from `ray_cluster`, as for `explain`.

    Returns:
        The explanation, as from `explain`.

    >>> fen = "r1bk3r/pppp1Bpp/5n2/2b5/2Q1P3/8/PPPP1PqP/RNB1K2R w KQ - 0 10"
    >>> found = explain_rating(model, fen, "Rf1", against="Qxc5")
    >>> round(found.total.mean().item(), 2), sorted(found.by("head").top(2).index)
    (0.58, [(0, 3), (0, 4)])
    """
    model = require_chess(model, "explain_rating")
    settings = {"positions": positions, "moves": moves, "against": against, "elos": elos}
    about = about_call("explain_rating", model, settings | {"log_odds": log_odds})
    corrupt, clean = rated_pair(model, positions, elos)
    return _explanation(model, clean, corrupt, moves, against, log_odds, about, cluster)


def _explanation(
    model: Chess,
    clean: ChessBatch,
    corrupt: ChessBatch,
    moves: Moves,
    against: Moves | None,
    log_odds: bool,
    about: dict[str, Any],
    cluster: Cluster | None,
) -> Explanation:
    call = exact_call(model)
    pair = Pair(clean, corrupt, "denoise", torch.equal(clean.planes, corrupt.planes))
    metric = logit_difference([corrupt, clean], moves, against, log_odds)
    runs = Comparison(model, call, pair, metric, about)
    # The split by head gives the total as well, so it is made at once.
    cells = Cells("head", "layer", dict(enumerate(head_outputs(call))), [OTHER])
    by_head, total = runs.split("change", cells, shares.by_head, cluster)
    return Explanation(total, by_head, runs)


def _by_square(runs: Comparison, half: Half | None, cluster: Cluster | None) -> Split:
    point, bypassing = runs.changed_squares()
    if point is runs.model.input_point:
        runs.pair.corrupt.check_inputs_patchable(runs.pair.clean)
    half = half or ("change" if point else "writes")
    if half != "change":
        point, remainders = runs.model.board_point, ["biases", OTHER]
        shares_of = partial(by_content, half=half, board=point)
    elif point:
        remainders = [OTHER] if bypassing else []
        shares_of = partial(shares.by_square, point=point, bypassing=bypassing)
    else:
        raise ValueError(
            f"In {runs.model.name} the ratings change no square, so the change does not pass "
            "through squares. Use half='looks_for' or 'writes'."
        )
    cells = Cells("square", None, {None: point}, remainders)
    return runs.split(half, cells, shares_of, cluster).split


def _by_feature(
    runs: Comparison, dictionaries: Dictionaries, half: Half | None, cluster: Cluster | None
) -> Split:
    splices = splices_of(runs.call, dictionaries)
    if len({splice.writes for splice in splices}) < len(splices):
        raise ValueError("Two of these dictionaries write at one hook point. Give one of them.")
    half = _half_for_features(runs, splices, half)
    if half == "change":
        remainders, shares_of = [OTHER], partial(shares.by_feature, splices=splices)
    else:
        remainders = ["biases", OTHER]
        shares_of = partial(by_content, half=half, board=runs.model.board_point, splices=splices)
    if isinstance(dictionaries, Sequence):
        points = {splice.writes.name: splice.features for splice in splices}
        names = {(s.writes.name, i): x for s in splices for i, x in feature_names(s.sae).items()}
        cells = Cells("feature", "hook", points, remainders, names)
    else:
        only = {None: splices[0].features}
        cells = Cells("feature", None, only, remainders, feature_names(dictionaries))
    return runs.split(half, cells, shares_of, cluster, splices).split


def _half_for_features(runs: Comparison, splices: Sequence[Splice], half: Half | None) -> Half:
    """The half that was asked for, or the default. One that would be all zeros is refused."""
    order, layers = runs.call.order, attention_layers(runs.call)
    # A difference that passes through no squares is Maia-2's rating, which enters at the queries.
    enters_at_queries = layers and runs.changed_squares().point is None
    first_change = layers[0].hook_q if enters_at_queries else runs.inputs[0]
    last_read = max((splice.reads for splice in splices), key=order)
    first_written = min((splice.writes for splice in splices), key=order)

    have_changed = order(last_read) >= order(first_change)
    half = half or ("change" if have_changed else "writes")
    if half == "change" and not have_changed:
        raise ValueError(
            f"The two runs do not differ at {last_read.name}, so its features have no change to "
            "split. Pass half='looks_for' or half='writes'."
        )
    if half != "change" and order(first_written) > order(layers[-1].hook_q):
        raise ValueError(
            f"No head reads {first_written.name}, which comes after them all. Use an earlier "
            "dictionary, or half='change'."
        )
    return half
