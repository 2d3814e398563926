"""XLA's autotuning files, legacy and new. docs/formats.md describes them."""
