"""Metrics, AUC, and the result type."""

import lazy_loader

# For `from maialens import metrics`.
__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["metrics"])
