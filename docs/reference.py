"""The parts of the manual that come from the code: `python -m docs.reference` writes them again.

They are kept in the repository, so that the pages can be read in a clone. A test fails if they are
out of date.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import maialens

DOCS = Path(__file__).parent

# A name without a package is one of `maialens`.
OUTLINE = {
    "How do I load and run a network?": """
        load_model HookedMaia MaiaConfig ChessModel verify
        maialens.hooks.model:HookedModel maialens.model.chess_model:ChessOutput
        maialens.model.cache:MaiaCache maialens.verification.verdict:Verdict
        maialens_adapters.maia1:HookedMaia1 maialens_adapters.maia3:HookedMaia3
        maialens_adapters.leela:HookedLeela""",
    "Where do I get positions, and what is true of them?": """
        Positions bundled_games label_concepts concepts threat_responses Stockfish Evaluation
        read_evaluations bundled_evaluations""",
    "Which pieces does a move depend on?": """
        removal_saliency gradient_saliency remove_piece add_piece move_piece counterfactuals
        corrupt""",
    "Which parts of the network does it depend on?": """
        ablate patch path_patch attribution_patch maialens.analysis.attribution:Attribution
        logit_attribution logit_lens attention_by_source metrics""",
    "What does the rating change?": """
        skill_sweep SkillSweep transition_points rating_grid interpolate_skill patch_ratings
        rating_slopes LEVEL_ELOS""",
    "How do the parts work together?": """
        explain explain_rating maialens.circuits.difference:Explanation
        maialens.circuits.split:Split trace Graph maialens.circuits.faithfulness:Faithfulness
        find_circuit maialens.circuits.graph:EdgeGraph maialens.circuits.edge_study:Curve""",
    "Which subspace does the network use?": "find_subspace maialens.analysis.subspaces:Subspaces",
    "Can a concept be read from the activations?": """
        train_probe Probe ProbeTraining Classes probe_levels fit_probe roc_auc cc_auc
        best_features auc_result maialens.analysis.square_probes:SquareProbe""",
    "How do I train and judge an SAE?": """
        collect open_store Activations Site SAETraining train_sae train_saes save_sae load_sae
        import_authors_saes scorecard maialens.sae.scoring:Scorecard board_scores
        match_features""",
    "What does a feature, a neuron or a direction mean?": """
        feature_activations position_features top_positions
        maialens.analysis.features:TopPositions matching_concepts promoted_moves name_features
        feature_names feature_catalogue maialens.analysis.catalogue:Catalogue
        maialens.analysis.catalogue:FeatureSummary""",
    "Can I change how it plays?": """
        steer sweep add_feature scale_feature clamp_feature reconstruction Direction
        feature_direction mean_difference skill_vector move_direction edits Edit Each MoverSquare
        plays_like maialens.analysis.rating_match:RatingMatch fine_tune
        maialens.analysis.tuning:Gains play_match Player
        maialens.analysis.matches:Match""",
    "How do two networks differ?": """
        compare.similarity compare.stitch compare.Stitch train_crosscoder compare.Crosscoder
        compare.Differences""",
    "How sure is a result, and how do I show it?": "Result explore "
    + " ".join(f"viz.{name}" for name in maialens.viz.__all__),
    "How do I run a whole study, or a large one?": """
        maialens.paper.reproduce:reproduce maialens.paper.settings:Settings
        maialens.maia1_study.reproduce:reproduce maialens.maia1_study.settings:Settings
        ray_cluster Cluster""",
    "How do I do the same for Othello?": """
        maialens_adapters.othello:Games maialens_adapters.othello:HookedOthello
        maialens_adapters.othello.model:OthelloOutput maialens_adapters.othello:label_boards
        maialens_adapters.othello:Changes maialens_adapters.othello:neuron_boards
        maialens_adapters.othello:plot_board maialens_adapters.othello.labels:
        maialens_adapters.othello.rules: maialens_adapters.othello.scores:
        maialens_adapters.othello.training:train""",
}
_INTRODUCTION = """# API reference

A name without a package is imported from `maialens`. `help(...)` gives the whole description of
each, with an example, and so does this page in the manual that `make docs` builds.
`python -m docs.reference` writes these tables from the docstrings."""
_CONSTANTS = {"LEVEL_ELOS": "One rating for each of Maia-2's 11 levels."}
# Their public methods are spread over their base classes.
_INHERITING = {"Positions", "Result", "ChessOutput"}
_OF_A_MODEL = (
    "[forward, point, fingerprint, batch_size, fast_paths, add_hook, hooks, add_sae, reset_saes, "
    "saes, acts_to_saes]"
)


def api(with_docstrings: bool = False) -> str:
    """The API reference. For the built manual, each table is followed by its whole docstrings."""
    parts = [_INTRODUCTION]
    for question, names in OUTLINE.items():
        rows = "\n".join(map(_row, names.split()))
        parts += [f"## {question}", f"| name | what it is for |\n|---|---|\n{rows}"]
        parts += [
            _entry(name) for name in names.split() if with_docstrings and name not in _CONSTANTS
        ]
    return "\n\n".join(parts) + "\n"


def hooks() -> str:
    """The page on hook points, which ends in a table of them all."""
    mini = maialens.HookedMaia.from_pretrained("mini", "cpu")
    released = maialens.HookedMaia(maialens.MaiaConfig())
    rows = {}
    for name, point in mini.hook_dict.items():
        shapes = (
            " x ".join(map(str, model.hook_dict[name].sizes.values())) for model in (released, mini)
        )
        general = re.sub(r"\.\d+\.", ".N.", name)
        rows[general] = f"| `{general}` | {', '.join(point.sizes)} | {' | '.join(shapes)} |\n"
    header = "| name | axes | released | `mini` |\n|---|---|---|---|\n"
    text, *_ = (DOCS / "hooks.md").read_text(encoding="utf-8").partition(header)
    return text + header + "".join(rows.values())


PAGES = {"api.md": api, "hooks.md": hooks}


def _thing(name: str) -> object:
    return pkgutil.resolve_name(name if ":" in name else f"maialens:{name}")


def _row(name: str) -> str:
    thing, shown = _thing(name), name.replace(":", ".").rstrip(".")
    if inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        shown += f"({', '.join(positional + ['...'] * (len(positional) < len(parameters)))})"
    summary = _CONSTANTS.get(name) or (inspect.getdoc(thing) or "").partition("\n\n")[0]
    return f"| `{shown}` | {' '.join(summary.split())} |"


def _entry(name: str) -> str:
    thing = _thing(name)
    path = thing.__name__ if inspect.ismodule(thing) else f"{thing.__module__}.{thing.__qualname__}"
    short = path.rpartition(".")[2]
    inherited = _OF_A_MODEL if short == "HookedModel" else str(short in _INHERITING).lower()
    return f"::: {path}\n    options: {{ inherited_members: {inherited} }}"


if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write(), encoding="utf-8")
