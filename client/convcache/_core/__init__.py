"""The rules that client and server share: problems, entries and ranking. Pure, with no I/O."""
