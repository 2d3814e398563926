"""Shares the autotuning results of XLA, which JAX and TensorFlow compile with."""
