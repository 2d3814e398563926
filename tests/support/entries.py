"""Drives the pure core as the server does."""

import itertools

from google.protobuf.timestamp_pb2 import Timestamp

from convcache import Problem
from convcache._arguments import record_item
from convcache._core.answer import look_up
from convcache._core.entry import record
from convcache._core.summary import describe_algorithm
from convcache._core.withholding import withhold
from convcache.v1.cache_pb2 import Entry
from support.samples import conv

PROBLEM = conv()

_clock = itertools.count(1)


def write(entry, results, source="host", limit=None, now=None, blocks=(), **options):
    measurements = record_item(PROBLEM, results).measurements
    now = Timestamp(seconds=now or next(_clock))
    record(entry, measurements, source=source, max_workspace=limit, now=now, **options)
    withhold(entry, blocks)
    return entry


def entry_of(results=None, **options):
    entry = Entry(problem=PROBLEM.to_proto())
    return entry if results is None else write(entry, results, **options)


def replay(history):
    entry = entry_of()
    for results, source, limit in history:
        write(entry, results, source, limit)
    return entry


def copy(entry):
    return Entry.FromString(entry.SerializeToString())


def served(entry, limit=None):
    result = look_up(entry, limit)
    return result.answer.config.algorithm.algo_id if result.HasField("answer") else None


def order(entry):
    return [candidate.algorithm.algo_id for candidate in entry.candidates]


class Stored:
    """The namespace's only environment, and its only entry."""

    def __init__(self, cache):
        self._cache = cache

    @property
    def environment(self):
        [environment] = self._cache.environments()
        return environment

    @property
    def entries(self):
        return list(self._cache.entries(self.environment))

    @property
    def entry(self):
        [entry] = self.entries
        return entry

    @property
    def problem(self):
        return Problem(self.entry.problem)

    def candidates(self):
        return {describe_algorithm(each.algorithm): each for each in self.entry.candidates}

    def engines(self):
        return list(self.candidates())

    def served(self):
        """Returns the engine that each entry serves."""
        best = (next(c for c in entry.candidates if not c.withheld) for entry in self.entries)
        return [describe_algorithm(candidate.algorithm) for candidate in best]
