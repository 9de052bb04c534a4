"""What any hooked model shares: hook points, edits, SAEs and caches. It knows no game.

Read it in this order:

1. `axes` and `point`: a hook point, and what its axes mean.
2. `staged`: a forward pass as a chain of stages that can stop and resume.
3. `call`: the hooks and SAEs that act in one call, which no other call can see.
4. `runs`: many edited runs of the same positions, sharing the work that no edit changes.
5. `model`: the entry points of TransformerLens and SAE-Lens, on top of those.
"""

import lazy_loader

# For `from maialens import edits`.
__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["edits"])
