"""Metrics, AUC, and the result type."""
