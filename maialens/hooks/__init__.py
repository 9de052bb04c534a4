"""What any hooked model shares: safe caching, staged runs, edits and SAEs. Knows no chess."""

import lazy_loader

# For `from maialens import edits`.
__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["edits"])
