"""Which problems are alike, and what their results suggest. Pure, with no I/O."""
