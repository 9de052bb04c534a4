"""`HookedMaia`: its layers, configuration and checkpoints."""
