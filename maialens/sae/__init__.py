"""Collecting activations, and training and scoring SAE-Lens SAEs on them."""
