"""A job that needs an algorithm for each of its layers, and tunes only what the cache lacks."""

import time

from numpy_tuner import ENVIRONMENT, tune

import convcache
from convcache import Problem

LAYERS = [
    Problem.convolution(input=(4, 3, 128, 128), filter=(32, 3, 7, 7)),
    Problem.convolution(input=(4, 64, 34, 34), filter=(64, 64, 3, 3)),
    Problem.convolution(input=(4, 128, 28, 28), filter=(16, 128, 1, 1)),
    Problem.convolution(input=(2, 4, 96, 96), filter=(4, 4, 21, 21)),
]

with convcache.connect() as cache:
    start = time.perf_counter()
    answers = cache.lookup_many(ENVIRONMENT, LAYERS)
    missing = [layer for layer, answer in zip(LAYERS, answers, strict=True) if answer is None]
    cache.record_many(ENVIRONMENT, [(layer, tune(layer)) for layer in missing])
    answers = cache.lookup_many(ENVIRONMENT, LAYERS)
    elapsed = time.perf_counter() - start

print(
    f"tuned {len(missing)} of {len(LAYERS)} layers, ready in {elapsed:.3f} s:",
    *(a and a.name for a in answers),
)
