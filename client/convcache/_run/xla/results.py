"""Puts together all that XLA has said about one key: its pick, its candidates and its problem."""

from collections.abc import Sequence
from typing import NamedTuple

from convcache._core.environment import Environment
from convcache._core.measurement import identity
from convcache._core.ranking import TOLERANCE
from convcache._formats.xla import hashes, keys, logs, operands, records
from convcache._formats.xla.records import NewEntry, XlaEntry
from convcache._run.xla.context import Context
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import RecordItem


class Result(NamedTuple):
    environment: Environment
    problem: pb.Problem
    pick: pb.Measurement
    others: list[pb.Measurement]

    def item(self) -> RecordItem:
        return RecordItem(problem=self.problem, measurements=[self.pick, *self.others])


def result_of(
    theirs: XlaEntry, search: logs.Search, context: Context, neighbours: Sequence[pb.Problem]
) -> Result:
    environment, item = records.to_item(theirs)
    problem, is_described = item.problem, isinstance(theirs, NewEntry)
    if isinstance(theirs, NewEntry):
        environment = context.environment_for(theirs.key.target.device)
        if hashes.AVAILABLE and (
            key := operands.key_with_hash(search.instruction, problem.variant, neighbours)
        ):
            problem = keys.parse_key(key)
            problem.variant = item.problem.variant

    def measure(entry: XlaEntry) -> pb.Measurement:
        measured = records.to_item(entry, keeps_version=is_described)[1].measurements[0]
        if " fusion(" in search.instruction:  # The number of a cuDNN fusion's plan is no engine's.
            measured.ClearField("algorithm")
        return measured

    runs = {identity(each): each for each in logs.measurements(search.runs, measure)}
    untimed = measure(theirs)
    pick = runs.pop(identity(untimed), None)
    if pick is None or pick.outcome == pb.OUTCOME_FAILED:
        return Result(environment, problem, untimed, [])
    # XLA passes over a candidate that gains a few microseconds for more workspace. This host is
    # already running its pick, so such a time must not make the others run something else.
    for each in runs.values():
        if each.seconds * TOLERANCE < pick.seconds or not pick.seconds:
            each.seconds = 0
    return Result(environment, problem, pick, list(runs.values()))
