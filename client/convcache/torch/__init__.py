"""Tunes PyTorch's convolutions through the cache. Start with `tuning`, or `tune` for one model."""

# First, since under `convcache run --tune-torch` it imports our modules, and needs each whole.
import torch as _torch  # noqa: F401

from convcache.torch._environment import environment
from convcache.torch._model import restore, tune
from convcache.torch._report import LayerReport, Report
from convcache.torch._tuning import tuning

__all__ = ["LayerReport", "Report", "environment", "restore", "tune", "tuning"]
