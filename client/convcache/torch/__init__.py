"""Tunes a PyTorch model's convolutions through the cache. Start with `tune`."""

from convcache.torch._environment import environment
from convcache.torch._model import restore, tune
from convcache.torch._report import LayerReport, Report

__all__ = ["LayerReport", "Report", "environment", "restore", "tune"]

# Pickles and tracebacks then name the public path, which no later release moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
