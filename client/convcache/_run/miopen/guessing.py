"""Makes up a line for a problem that has none: from suggestions, or to keep MIOpen off a solver.

Only MIOpen knows whether a solver applies, and what workspace it then needs. So it is given a
draft, and is asked for its solutions.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from convcache._formats.miopen import records
from convcache._formats.miopen.solvers import SOLVER_NAMES
from convcache.v1 import cache_pb2 as pb

# A made-up line's times only give its order. No heuristic of MIOpen's ends in this fraction.
_FIRST_MS = 1000.25
_MAX_SOLVERS = 10


class Solution(NamedTuple):
    solver: int
    hundredths_of_ms: int
    workspace: int


ListSolutions = Callable[[str], list[Solution]]
"""Writes a line, unless that is empty, and returns the solutions that MIOpen then has."""


def suggested(key: str, guesses: Sequence[pb.Candidate], room: float, ask: ListSolutions) -> str:
    """Returns a line with those of the guesses that apply and fit the `room`, or else ""."""
    names = {round(100 * (_FIRST_MS + n)): each.name for n, each in enumerate(guesses)}
    solutions = ask(_line(key, [(each.name, each.workspace) for each in guesses]))
    fitting = (x for x in solutions if x.hundredths_of_ms in names and x.workspace <= room)
    return _line(key, [(names[each.hundredths_of_ms], each.workspace) for each in fitting])


def avoiding(
    key: str, withheld: Collection[str], hidden: str, ask: ListSolutions
) -> tuple[str, str]:
    """Returns a line of MIOpen's own guesses, less the `withheld` ones, if it would pick one.

    If nothing else applies, it returns instead the name of the solver that will run.
    """
    named = [(SOLVER_NAMES.get(each.solver, ""), each.workspace) for each in ask(hidden)]
    if not named or not (hidden or named[0][0] in withheld):
        return "", ""
    line = _line(key, [each for each in named if each[0] and each[0] not in withheld])
    return line, "" if line else named[0][0]


def hiding(key: str) -> str:
    """Returns a line with no real solver, which hides that of the system database."""
    return _line(key, [("None", 0)])


def _line(key: str, solvers: Sequence[tuple[str, int]]) -> str:
    candidates = [
        pb.Candidate(name=name, seconds=(_FIRST_MS + n) / 1000, workspace=workspace)
        for n, (name, workspace) in enumerate(solvers[:_MAX_SOLVERS])
    ]
    return records.join_candidates(key, candidates) if candidates else ""
