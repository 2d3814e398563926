"""Guesses algorithms from the host copy, and keeps each guess so that the host's ranks agree."""

import sqlite3
import time
from collections.abc import Sequence

from convcache._core.answer import look_up
from convcache._core.environment import Environment
from convcache._core.guessing import Guesser
from convcache._core.position import position
from convcache._core.problem import Problem
from convcache._core.withholding import is_blocked, withhold
from convcache._run.host_copy.database import Database, seal, unseal
from convcache._run.host_copy.entries import Entries, place_of
from convcache._run.host_copy.usage import Usage
from convcache.v1 import cache_pb2 as pb

_MAX_KEPT, _MAX_TRIED = 200_000, 5


class Guesses:
    """Makes each guess once for the host. It is thread-safe.

    What any job on this host has decided since ours began holds for ours too. Otherwise an entry
    that arrived between two ranks' look-ups could give them different guesses.
    """

    def __init__(
        self, database: Database, entries: Entries, usage: Usage, origin: str, began: float
    ) -> None:
        self._database, self._entries, self._usage = database, entries, usage
        self._origin, self._began = origin, began

    def recall(
        self, environment: Environment, problem: Problem, blocks: Sequence[pb.Selector]
    ) -> list[pb.Candidate] | None:
        """Returns what another rank has guessed, best first, or None if this is the first."""
        key = place_of(self._origin, environment) + problem.fingerprint
        found = self._database.read(lambda sql: self._read(sql, key))
        return None if found is None else _without(found, blocks)

    def make(
        self,
        environment: Environment,
        problem: Problem,
        blocks: Sequence[pb.Selector],
        limit: int | None = None,
    ) -> list[pb.Candidate]:
        """Returns the confident guesses, best first. Only searches as wide as `limit` count."""
        if (where := position(described := problem.to_proto())) is None:
            return []
        nearest = self._entries.nearest(environment, where)
        for near in nearest:
            withhold(near.entry, blocks)
        guesser = Guesser(described, None)
        guesser.rule_out(near.entry for near in nearest)
        whole = [near for near in nearest if not look_up(near.entry, limit).wants_tuning]
        ours = pb.Entry(candidates=guesser.confident(whole)[:_MAX_TRIED])
        key = place_of(self._origin, environment) + problem.fingerprint

        def work(sql: sqlite3.Connection) -> pb.Entry:
            if (theirs := self._read(sql, key)) is not None:
                return theirs
            row = sql.execute(
                "REPLACE INTO guesses VALUES (?, ?, ?)", [key, seal(ours, key), time.time()]
            )
            sql.execute("DELETE FROM guesses WHERE rowid < ?", [(row.lastrowid or 0) - _MAX_KEPT])
            return ours

        agreed = self._database.write(work, syncs=False)
        if agreed is ours and ours.candidates:  # The ranks of one host ask only once.
            self._usage.want(environment, problem, is_guess=True)
        return _without(agreed, blocks)

    def _read(self, sql: sqlite3.Connection, key: bytes) -> pb.Entry | None:
        query = "SELECT guess FROM guesses WHERE problem = ? AND guessed_at BETWEEN ? AND ?"
        row = sql.execute(query, [key, self._began, time.time()]).fetchone()
        return unseal(pb.Entry, row[0], key) if row else None


def _without(guess: pb.Entry, blocks: Sequence[pb.Selector]) -> list[pb.Candidate]:
    return [each for each in guess.candidates if not any(is_blocked(each, x) for x in blocks)]
