"""Patching, ablation, steering, attribution, lenses, probes and skill sweeps."""
