"""Ranks suggestions for a problem from its nearest entries. See docs/variable-shapes.md."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convcache._core.answer import served_candidate
from convcache._core.checks import INT64_MAX
from convcache._core.measurement import Identity, identity
from convcache._core.summary import NO_ALGO_ID
from convcache._core.withholding import is_blocked
from convcache.v1 import cache_pb2 as pb

NEIGHBOURS = 16
# A job runs a suggestion from this confidence on, if it was timed on a neighbour this near. Both
# were chosen on the validation split of benchmarks/guesses.py.
CONFIDENT, _NEAR = 0.85, 1.5

_GOOD_SLOWDOWN = 1.05
# A loss is the logarithm of the slowdown against the served candidate, so pins count too.
_WORST_LOSS = 2.0
# Every candidate starts with a small vote for a moderate loss, so that one distant neighbour cannot
# put it ahead of a candidate that many near ones have measured.
_PRIOR_VOTE, _PRIOR_LOSS = 0.02, 0.3
# Confidence assumes one more neighbour, this far away, on which the candidate did badly.
_DOUBT_DISTANCE = 3.0
_WORKSPACE_NEIGHBOURS = 3
# A bare number, or an engine's as cuDNN and XLA write it: ConvFwd_eng28_k2=4, eng28{k2=4}.
_NUMBER_AS_NAME = re.compile(r"^\d+$|(?<![a-z])eng\d", re.IGNORECASE)


class NearbyEntry(NamedTuple):
    entry: pb.Entry
    distance: float


class _Vote(NamedTuple):
    """How one candidate did on one neighbour."""

    near: NearbyEntry
    candidate: pb.Candidate
    weight: float
    slowdown: float
    """The time relative to the fastest candidate's, or 0 if it is unknown."""
    loss: float
    rank: int


class Guesser:
    """Collects suggestions for one problem from one or more environments."""

    def __init__(self, problem: pb.Problem, max_workspace: int | None) -> None:
        self._problem = problem
        self.blocks: list[pb.Selector] = []
        self._max_workspace = max_workspace
        self._withheld: set[Identity] = set()
        self._weighed: set[Identity] = set()

    def rule_out(self, entries: Iterable[pb.Entry]) -> None:
        """Excludes every candidate that is withheld in any of these entries.

        An algorithm that failed on a similar shape is unsafe, however well it did on others.
        """
        self._withheld.update(identity(c) for e in entries for c in e.candidates[:] if c.withheld)

    def guess(self, nearest: Sequence[NearbyEntry], *, same_version: bool) -> list[pb.Suggestion]:
        """Returns suggestions, best first, without candidates that earlier calls considered."""
        ranked = self._ranked(nearest, same_version)
        return list(filter(self._fits, (self._describe(votes, same_version) for votes in ranked)))

    def confident(
        self, nearest: Sequence[NearbyEntry], least: float = CONFIDENT
    ) -> list[pb.Candidate]:
        """Returns the candidates that may run in place of a search, best first, with no times."""
        return [
            pb.Candidate(
                name=(candidate := votes[0].candidate).name,
                algorithm=candidate.algorithm if candidate.HasField("algorithm") else None,
                workspace=self._estimate_workspace(votes),
            )
            for votes in self._ranked(nearest, same_version=True)
            if _confidence(votes) >= least and votes[0].near.distance <= _NEAR
        ]

    def _ranked(self, nearest: Sequence[NearbyEntry], same_version: bool) -> list[list[_Vote]]:
        self.rule_out(near.entry for near in nearest)
        total = sum(_weight(near.distance) for near in nearest)
        settled = self._withheld | self._weighed
        ballots = {
            key: votes
            for key, votes in _votes(nearest).items()
            if key not in settled and self._may_guess(votes[0].candidate, same_version)
        }
        self._weighed.update(ballots)
        return sorted(ballots.values(), key=lambda votes: _expectation(votes, total))

    def _may_guess(self, candidate: pb.Candidate, same_version: bool) -> bool:
        # Native bytes mean nothing for another problem.
        is_known = candidate.name or candidate.HasField("algorithm")
        carries_over = is_known if same_version else _crosses_versions(candidate)
        return bool(carries_over) and not any(is_blocked(candidate, b) for b in self.blocks)

    def _fits(self, suggestion: pb.Suggestion) -> bool:
        return self._max_workspace is None or (
            suggestion.HasField("estimated_workspace")
            and suggestion.estimated_workspace <= self._max_workspace
        )

    def _describe(self, votes: list[_Vote], same_version: bool) -> pb.Suggestion:
        candidate = votes[0].candidate
        suggestion = pb.Suggestion(
            name=candidate.name,
            confidence=_confidence(votes),
            estimated_workspace=self._estimate_workspace(votes),
        )
        if same_version and candidate.HasField("algorithm"):
            suggestion.config.algorithm.CopyFrom(candidate.algorithm)
        else:
            suggestion.config.algorithm.algo_id = NO_ALGO_ID
        for vote in votes:
            near = suggestion.neighbours.add(
                problem=vote.near.entry.problem,
                distance=vote.near.distance,
                seconds=vote.candidate.seconds,
                slowdown=vote.slowdown,
            )
            if near.problem.variant == self._problem.variant:
                near.problem.ClearField("variant")
        return suggestion

    def _estimate_workspace(self, votes: list[_Vote]) -> int | None:
        known = [vote for vote in votes if vote.candidate.HasField("workspace")]
        return max(map(self._scaled_workspace, known[:_WORKSPACE_NEIGHBOURS]), default=None)

    def _scaled_workspace(self, vote: _Vote) -> int:
        """Scales a neighbour's workspace by the tensor that grows most, to err on the high side."""
        if not (workspace := vote.candidate.workspace):
            return 0
        sizes = zip(_elements(self._problem), _elements(vote.near.entry.problem), strict=True)
        return min(max(-(-workspace * ours // theirs) for ours, theirs in sizes), INT64_MAX)


def _crosses_versions(candidate: pb.Candidate) -> bool:
    """Returns whether a candidate means the same in another version of its library.

    Names do. Numbers do not, even when a name contains them, as cuDNN's engine names do.
    """
    is_engine = candidate.algorithm.tuning_knobs or candidate.algorithm.is_cudnn_frontend
    return bool(candidate.name) and not (is_engine or _NUMBER_AS_NAME.search(candidate.name))


def _votes(nearest: Sequence[NearbyEntry]) -> dict[Identity, list[_Vote]]:
    """Groups the neighbours' votes by candidate.

    A neighbour that lacks a candidate casts no vote on it: most likely it did not apply there.
    """
    votes = defaultdict(list)
    for near in nearest:
        if (served := served_candidate(near.entry)) is None:
            continue
        weight, candidates = _weight(near.distance), near.entry.candidates[:]
        fastest = min((c.seconds for c in candidates if c.seconds and not c.withheld), default=0)
        for rank, candidate in enumerate(candidates, 1):
            slowdown = min(candidate.seconds / fastest, sys.float_info.max) if fastest else 0
            if candidate is served:
                loss, rank = 0.0, 0
            elif candidate.seconds and served.seconds:
                loss = min(math.log(max(candidate.seconds / served.seconds, 1)), _WORST_LOSS)
            else:
                loss = _WORST_LOSS
            votes[identity(candidate)].append(_Vote(near, candidate, weight, slowdown, loss, rank))
    return votes


def _confidence(votes: list[_Vote]) -> float:
    good = sum(vote.weight for vote in votes if 0 < vote.slowdown <= _GOOD_SLOWDOWN)
    return good / (sum(vote.weight for vote in votes) + _weight(_DOUBT_DISTANCE))


def _expectation(votes: list[_Vote], total: float) -> tuple[float, float]:
    """Returns a candidate's expected loss and, to break ties, its mean rank."""
    prior = _PRIOR_VOTE * total
    weight = prior + sum(vote.weight for vote in votes)
    loss = prior * _PRIOR_LOSS + sum(vote.weight * vote.loss for vote in votes)
    return loss / weight, sum(vote.weight * vote.rank for vote in votes) / weight


def _weight(distance: float) -> float:
    return (1 + distance) ** -3


def _elements(problem: pb.Problem) -> list[int]:
    return [math.prod(t.dimensions[:]) for t in (problem.input, problem.filter, problem.output)]
