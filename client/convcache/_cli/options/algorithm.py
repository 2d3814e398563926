"""The options that name an algorithm."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from convcache._arguments import selector
from convcache._core import checks
from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto


class AlgorithmArgument(NamedTuple):
    """An algorithm from the command line. At least one of the two fields is set."""

    name: str
    numbered: AlgorithmProto | None

    def selector(self) -> pb.Selector:
        if self.name and self.numbered is not None:
            raise click.UsageError("give either --name or --algo-id, not both")
        return selector(self.numbered or self.name)


def algorithm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the algorithm options to a command, and passes them to it as `algorithm`."""

    @click.option("--name", default="", help="The algorithm's name.")
    @click.option("--algo-id", type=int, help="The algorithm's number.")
    @click.option("--knob", "knobs", metavar="N=VALUE", type=_knob, multiple=True)
    @click.option("--tensor-ops", is_flag=True, help="Its math type is TENSOR_OP_MATH.")
    @functools.wraps(command)
    def wrapper(
        *args: Any,
        name: str,
        algo_id: int | None,
        knobs: tuple[tuple[int, int], ...],
        tensor_ops: bool,
        **kwargs: Any,
    ) -> None:
        numbered = None
        if algo_id is not None:
            numbered = AlgorithmProto(
                algo_id=checks.integer("--algo-id", algo_id, minimum=-1), tuning_knobs=dict(knobs)
            )
            if tensor_ops:
                numbered.math_type = AlgorithmProto.TENSOR_OP_MATH
        elif knobs or tensor_ops or not name:
            raise click.UsageError(
                "give --name or --algo-id; --knob and --tensor-ops need --algo-id"
            )
        command(*args, algorithm=AlgorithmArgument(name, numbered), **kwargs)

    return wrapper


def _knob(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"k?(-?[0-9]{1,18})=(-?[0-9]{1,18})", text):
        return int(match[1]), int(match[2])
    raise click.BadParameter(f"{text!r} is not two whole numbers, as in 2=4")
