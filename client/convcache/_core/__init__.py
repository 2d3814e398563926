"""What client and server must agree on: problems, entries and ranking. Pure, with no I/O."""
