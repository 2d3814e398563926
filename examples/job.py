"""A job that needs an algorithm for each of its layers, and shares the tuning with others."""

import time

from numpy_tuner import ENVIRONMENT, tune

import convcache
from convcache import Problem

LAYERS = [
    Problem.convolution(input=(2, 3, 96, 96), filter=(32, 3, 7, 7)),
    Problem.convolution(input=(4, 64, 34, 34), filter=(64, 64, 3, 3)),
    Problem.convolution(input=(4, 128, 28, 28), filter=(16, 128, 1, 1)),
    Problem.convolution(input=(4, 16, 48, 48), filter=(16, 16, 5, 5)),
    Problem.convolution(input=(1, 8, 56, 56), filter=(8, 8, 13, 13)),
    Problem.convolution(input=(1, 4, 64, 64), filter=(4, 4, 21, 21)),
]

with convcache.connect() as cache:
    start = time.perf_counter()
    answers = cache.get_or_tune_many(ENVIRONMENT, LAYERS, tune)
    elapsed = time.perf_counter() - start

names = " ".join(answer.name if answer else "default" for answer in answers)
print(f"tuned {cache.stats.tuned} of {len(LAYERS)} layers, ready in {elapsed:.3f} s: {names}")
