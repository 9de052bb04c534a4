from . import compare, viz
from .analysis.ablation import ablate
from .analysis.attribution import attribution_patch
from .analysis.catalogue import feature_catalogue
from .analysis.corruption import corrupt
from .analysis.directions import mean_difference, move_direction, skill_vector
from .analysis.features import matching_concepts, promoted_moves, top_positions
from .analysis.lens import logit_lens
from .analysis.logits import logit_attribution
from .analysis.matches import Player, play_match
from .analysis.patching import patch, patch_ratings
from .analysis.path_patching import path_patch
from .analysis.probe_fitting import ProbeTraining, fit_probe
from .analysis.probe_training import Classes, probe_levels, train_probe
from .analysis.probes import Probe
from .analysis.rating_effects import attention_by_source, rating_slopes
from .analysis.rating_match import plays_like
from .analysis.saliency import gradient_saliency, removal_saliency
from .analysis.skill import (
    SkillSweep,
    interpolate_skill,
    rating_grid,
    skill_sweep,
    transition_points,
)
from .analysis.steering import add_feature, clamp_feature, feature_direction, scale_feature, steer
from .analysis.subspaces import find_subspace
from .analysis.sweeps import sweep
from .analysis.tuning import fine_tune
from .board import concepts
from .board.counterfactuals import add_piece, counterfactuals, move_piece, remove_piece
from .board.engine import Stockfish
from .board.evaluation_files import read_evaluations
from .board.evaluations import Evaluation
from .board.positions import Positions
from .board.ratings import LEVEL_ELOS
from .board.responses import threat_responses
from .circuits.difference import explain, explain_rating
from .circuits.finding import find_circuit
from .circuits.graph import Graph
from .circuits.tracing import trace
from .compare.crosscoders import train_crosscoder
from .data import bundled_evaluations, bundled_games
from .explorer.widget import explore
from .hooks import edits
from .hooks.direction import Direction
from .hooks.edits import Edit
from .hooks.indexing import Each
from .hooks.saes import feature_names
from .measure import metrics
from .measure.auc import auc_result, best_features, cc_auc, roc_auc
from .measure.labels import label_concepts
from .measure.result import Result
from .model.chess_model import ChessModel
from .model.config import MaiaConfig
from .model.maia import HookedMaia
from .model.registry import load_model
from .plumbing.cluster import Cluster, ray_cluster
from .plumbing.sides import MoverSquare
from .sae.activations import Activations, Site
from .sae.authors import import_authors_saes
from .sae.collecting import collect
from .sae.config import SAETraining
from .sae.features import feature_activations, position_features
from .sae.judging import board_scores
from .sae.matching import match_features
from .sae.naming import name_features
from .sae.saved import load_sae, save_sae
from .sae.scoring import reconstruction, scorecard
from .sae.store import open_store
from .sae.training import train_sae, train_saes
from .verification.verdict import verify

__all__ = [
    "LEVEL_ELOS",
    "Activations",
    "ChessModel",
    "Classes",
    "Cluster",
    "Direction",
    "Each",
    "Edit",
    "Evaluation",
    "Graph",
    "HookedMaia",
    "MaiaConfig",
    "MoverSquare",
    "Player",
    "Positions",
    "Probe",
    "ProbeTraining",
    "Result",
    "SAETraining",
    "Site",
    "SkillSweep",
    "Stockfish",
    "ablate",
    "add_feature",
    "add_piece",
    "attention_by_source",
    "attribution_patch",
    "auc_result",
    "best_features",
    "board_scores",
    "bundled_evaluations",
    "bundled_games",
    "cc_auc",
    "clamp_feature",
    "collect",
    "compare",
    "concepts",
    "corrupt",
    "counterfactuals",
    "edits",
    "explain",
    "explain_rating",
    "explore",
    "feature_activations",
    "feature_catalogue",
    "feature_direction",
    "feature_names",
    "find_circuit",
    "find_subspace",
    "fine_tune",
    "fit_probe",
    "gradient_saliency",
    "import_authors_saes",
    "interpolate_skill",
    "label_concepts",
    "load_model",
    "load_sae",
    "logit_attribution",
    "logit_lens",
    "match_features",
    "matching_concepts",
    "mean_difference",
    "metrics",
    "move_direction",
    "move_piece",
    "name_features",
    "open_store",
    "patch",
    "patch_ratings",
    "path_patch",
    "play_match",
    "plays_like",
    "position_features",
    "probe_levels",
    "promoted_moves",
    "rating_grid",
    "rating_slopes",
    "ray_cluster",
    "read_evaluations",
    "reconstruction",
    "removal_saliency",
    "remove_piece",
    "roc_auc",
    "save_sae",
    "scale_feature",
    "scorecard",
    "skill_sweep",
    "skill_vector",
    "steer",
    "sweep",
    "threat_responses",
    "top_positions",
    "trace",
    "train_crosscoder",
    "train_probe",
    "train_sae",
    "train_saes",
    "transition_points",
    "verify",
    "viz",
]
