"""What any hooked model shares: safe caching, staged runs, edits and SAEs. Knows no chess."""
