"""From the files that researchers have to rows of positions, with nothing dropped silently."""
