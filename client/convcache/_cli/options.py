"""Turns the options that commands share into a client, environments, problems and algorithms."""

import difflib
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import click

from convcache import Client
from convcache._arguments import selector
from convcache._cli.output import Command, json_option, warn
from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.environment import RESTRICTED, Environment, environment_from_proto
from convcache._core.problem import Problem
from convcache._display import units
from convcache._display.units import printable
from convcache._formats import pasted
from convcache._formats.miopen.driver import SPELLINGS
from convcache._formats.xla.environments import is_on
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache.v1.service_pb2 import GetJobResponse

T = TypeVar("T")
Pairs = tuple[tuple[str, str], ...]

_MAX_LISTED = 20


def _option_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    @functools.wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except InvalidInputError as error:
            raise click.BadParameter(str(error)) from None

    return convert


size_type = _option_type(units.size)
seconds_type = _option_type(units.seconds)
age_type = _option_type(units.age)
shape_type = _option_type(units.shape)

max_workspace_option = click.option(
    "--max-workspace",
    metavar="SIZE",
    type=size_type,
    help="The most workspace that an algorithm may need, such as 512MiB or 0.",
)


job_option = click.option(
    "--job", metavar="NAME", help="Only the problems that this job has used; see `convcache jobs`."
)


reason_option = click.option(
    "--reason", default="", help="Your reason, which is shown wherever this pin or block is."
)


def pair_type(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise click.BadParameter(f"{text!r} is not KEY=VALUE")
    return key, value


_PROBLEM_HELP = """\
PROBLEM is an id, a title or a row of `convcache list`; shapes, such as "32x64x56x56 * 64x64x3x3";
lines of a log with MIOpen keys, MIOpenDriver lines or XLA's convolutions; or the repro in one of
PyTorch's errors. To name one exactly, give --input and --filter instead."""

# Unknown options are let through, so that a driver line can be pasted without quotes.
problem_command = functools.partial(
    click.command, context_settings={"ignore_unknown_options": True}, epilog=_PROBLEM_HELP
)
"""Takes the place of `click.command()` for a command that has `problem_options`."""

_SHAPE_OPTIONS: dict[str, dict[str, Any]] = {
    "input": {
        "type": shape_type,
        "metavar": "NxCxHxW",
        "help": "The input's shape, in this order for any layout.",
    },
    "filter": {
        "type": shape_type,
        "metavar": "KxCxRxS",
        "help": "The filter's shape. C counts one group's channels.",
    },
    "kind": {"help": "forward (default), backward_data, backward_filter, forward_bias_activation."},
    "padding": {"type": shape_type, "metavar": "N|HxW"},
    "stride": {"type": shape_type, "metavar": "N|HxW"},
    "dilation": {"type": shape_type, "metavar": "N|HxW"},
    "groups": {"type": int},
    "dtype": {"help": "f32 (default), f16, bf16, s8, ..."},
    "output_dtype": {"help": "The output's type, if it differs from --dtype."},
    "layout": {"help": "NCHW (default), NHWC, ..."},
    "activation": {"help": "For forward_bias_activation: relu, ..."},
    "variant": {"help": "Settings that are part of the problem, or an opaque problem's whole key."},
}


class NoEnvironmentError(InvalidInputError):
    """No environment matches the options."""


@dataclass(frozen=True)
class EnvironmentFilter:
    """The values of --device, --library, --version and --tag. One left out matches anything."""

    device: str | None
    library: str | None
    version: str | None
    tags: dict[str, str]
    entry_id: str = ""
    """Where several environments match, the one that has this entry is meant."""

    @property
    def is_empty(self) -> bool:
        return (self.device, self.library, self.version, self.tags) == (None, None, None, {})

    def all(self, cache: Client) -> list[Environment]:
        """Returns the matching environments. Raises if there is none."""
        known = cache.environments()
        if found := [environment for environment in known if self.matches(environment)]:
            return found
        namespace = f"the namespace {cache.namespace!r}"
        if not known:
            raise NoEnvironmentError(describe_empty(cache))
        raise NoEnvironmentError(f"no environment matches; {namespace} has:{_listing(known)}")

    def one(self, cache: Client, job: str | None = None) -> Environment:
        """Returns the matching environment. Raises if there is none, or several.

        Where several match, it prefers those that a `job` has used.
        """
        matching = self.all(cache)
        if job is not None:
            used = environments_of(cache, job)
            matching = [each for each in matching if each in used] or matching
            if len(matching) == 1:
                return matching[0]
        # A job's setting makes these, and must not change what an operator's command selects.
        found = [e for e in matching if RESTRICTED in self.tags or RESTRICTED not in e.tags]
        if not found:
            raise NoEnvironmentError(f"only restricted searches match; choose:{_listing(matching)}")
        if self.version is not None and (exact := self._exact()) in found:
            return exact
        if len(found) > 1 and self.entry_id:
            found = [
                x for x in found if any(cache.entries(x, fingerprint_prefix=self.entry_id))
            ] or found
        if len(found) > 1:
            raise InvalidInputError(f"{len(found)} environments match; choose:{_listing(found)}")
        return found[0]

    def one_or_new(self, cache: Client) -> Environment:
        """Like `one`, but returns a new environment if the options name one in full."""
        try:
            return self.one(cache)
        except NoEnvironmentError:
            new = self._exact()
            if new is None:
                raise InvalidInputError(
                    "no environment matches; give --device and --library to make one"
                ) from None
            warn(f"No environment matches, so this makes a new one: {new}")
            return new

    def one_or_unknown(self, cache: Client) -> Environment:
        """Like `one`, but accepts a --version that has no entries."""
        try:
            return self.one(cache)
        except NoEnvironmentError:
            if self.version is None:
                raise
            any_version = replace(self, version=None)
            sibling = self._exact() or any_version._one_of_versions(cache)
            return replace(sibling, version=self.version)

    def _one_of_versions(self, cache: Client) -> Environment:
        """Like `one`, but picks any match if the matches differ only in version."""
        found = self.all(cache)
        is_one = len({replace(each, version="") for each in found}) == 1
        return found[0] if is_one else self.one(cache)

    def _exact(self) -> Environment | None:
        if self.device is None or self.library is None:
            return None
        return Environment(self.device, self.library, self.version or "", self.tags)

    def matches(self, environment: Environment) -> bool:
        return (
            (self.device is None or is_on(environment, self.device))
            and self.library in (None, environment.library)
            and self.version in (None, environment.version)
            and self.tags.items() <= environment.tags.items()
        )


def describe_empty(cache: Client) -> str:
    text = Session.of(cache).bulk().describe_empty()
    return text if text.endswith("?") else f"{text}; `convcache import` fills it"


def count_entries(cache: Client, environments: Container[Environment]) -> int:
    """Returns how many entries these environments have together."""
    rows = cache.namespace_stats().environments
    return sum(r.entries for r in rows if environment_from_proto(r.environment) in environments)


def find_job(cache: Client, name: str, problems: int | None = 1) -> GetJobResponse:
    """Returns a job with so many of its problems, or with all. Raises if there is no such job."""
    bulk = Session.of(cache).bulk()
    if (found := bulk.job(checks.required_text("job", name), problems)).HasField("job"):
        return found
    near = difflib.get_close_matches(name, [job.name for job in itertools.islice(bulk.jobs(), 500)])
    advice = f"Did you mean {near[0]!r}?" if near else "`convcache jobs` lists those that have"
    raise InvalidInputError(
        f"no job {name!r} has run in the namespace {cache.namespace!r}. {advice}"
    )


def environments_of(cache: Client, job: str) -> set[Environment]:
    """Returns the environments that a job has used. Raises if it has used none."""
    if not (found := find_job(cache, job).environments):
        raise InvalidInputError(f"the job {job!r} has not been seen to use any problem")
    return set(map(environment_from_proto, found))


def environment_options(command: Command) -> Command:
    """Adds the environment options to a command, and passes them to it as `where`."""

    @click.option("--device", help="Only environments with this device.")
    @click.option("--library", help="Only those of this library: cudnn, miopen, xla, ...")
    @click.option("--version", help="Only those of this version. A MIOpen system database has ''.")
    @click.option(
        "--tag",
        "tags",
        metavar="KEY=VALUE",
        type=pair_type,
        multiple=True,
        help="Only those with this tag.",
    )
    @functools.wraps(command)
    def wrapper(
        device: str | None, library: str | None, version: str | None, tags: Pairs, **kwargs: Any
    ) -> None:
        command(where=EnvironmentFilter(device, library, version, dict(tags)), **kwargs)

    return wrapper


def _listing(environments: list[Environment]) -> str:
    lines = [as_options(environment) for environment in environments[:_MAX_LISTED]]
    if len(environments) > _MAX_LISTED:
        lines.append("... `convcache environments` lists the rest")
    return "".join(f"\n  {line}" for line in lines)


def as_options(environment: Environment) -> str:
    words = ["--device", environment.device, "--library", environment.library]
    words += ["--version", environment.version]
    for key, value in environment.tags.items():
        words += ["--tag", f"{key}={value}"]
    return printable(shlex.join(words))


@dataclass(frozen=True)
class ProblemArgument:
    """What the command line says about problems."""

    problems: list[Problem]
    """Those that it names in full, before they are matched to an environment's keys."""
    entry_id: str = ""
    text: str = ""

    def all(self, cache: Client, environment: Environment) -> list[Problem]:
        """Returns the problems. A driver line can name one for each direction."""
        stored = functools.partial(Session.of(cache).bulk().problems, environment)
        return pasted.resolve(self.text or self.problems[0], environment, stored)

    def one(self, cache: Client, environment: Environment) -> Problem:
        if len(found := self.all(cache, environment)) > 1:
            is_one_layer = len({str(each).partition(" ")[2] for each in found}) == 1
            lead = "that runs several directions. Add -F 1, -F 2 or -F 4, or else"
            raise pasted.AmbiguousError(
                lead if is_one_layer else "that names several problems", found
            )
        return found[0]


def find_entry(cache: Client, environment: Environment, problem: Problem) -> pb.Entry | None:
    """Returns a problem's entry, or None. Unlike a look-up, it counts no hit or miss."""
    return next(cache.entries(environment, fingerprint_prefix=problem.fingerprint.hex()), None)


def problem_options(command: Command, required: bool = True) -> Command:
    """Adds PROBLEM and the shape options to a command, and passes them to it as `named`.

    A problem lies in an environment, so it also adds `environment_options`, and then --json.
    """

    @environment_options
    @json_option
    @functools.wraps(command)
    def wrapper(words: tuple[str, ...], **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _SHAPE_OPTIONS}
        given = {name: value for name, value in options.items() if value is not None}
        named = None
        if words:
            named = _from_words(words, given)
            kwargs["where"] = replace(kwargs["where"], entry_id=named.entry_id)
        elif given or required:
            named = _from_shapes(given)
        command(named=named, **kwargs)

    for name, settings in reversed(_SHAPE_OPTIONS.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(wrapper)
    return click.argument("words", metavar="[PROBLEM]", nargs=-1)(wrapper)


optional_problem_options = functools.partial(problem_options, required=False)
"""Like `problem_options`, but `named` is None if the user gave no problem."""


def _from_words(words: tuple[str, ...], shape_options: dict[str, Any]) -> ProblemArgument:
    text = " ".join(words)
    for word in words:
        if word.partition("=")[0] in ("--server", "--namespace"):
            raise click.UsageError("--server and --namespace go before the command")
        # A mistyped convcache option must not be taken for a flag of MIOpenDriver.
        is_the_drivers = pasted.is_driver_line(text) and word in SPELLINGS
        if re.match(r"--?[A-Za-z]", word) and not is_the_drivers:
            context = click.get_current_context()
            ours = [option for param in context.command.params for option in param.opts]
            raise click.NoSuchOption(word, None, difflib.get_close_matches(word, ours), context)
    if shape_options:
        raise click.UsageError(f"give either PROBLEM or --{next(iter(shape_options))}, not both")
    return ProblemArgument(pasted.problems_in(text), pasted.id_in(text), text)


def _from_shapes(options: dict[str, Any]) -> ProblemArgument:
    if options.keys() == {"variant"}:
        return ProblemArgument([Problem.opaque(options["variant"])])
    if not options.keys() >= {"input", "filter"}:
        raise click.UsageError("give a PROBLEM, or both --input and --filter")
    for name in ("padding", "stride", "dilation"):
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    return ProblemArgument([Problem.convolution(**options)])


class AlgorithmArgument(NamedTuple):
    """An algorithm from the command line. At least one of the two fields is set."""

    name: str
    numbered: AlgorithmProto | None

    def selector(self, reason: str = "") -> pb.Selector:
        if self.name and self.numbered is not None:
            raise click.UsageError("give either --name or --algo-id, not both")
        return selector(self.numbered or self.name, reason)


def algorithm_options(command: Command, or_source: bool = False) -> Command:
    """Adds the algorithm options to a command, and passes them to it as `algorithm`."""

    @click.option(
        "--name",
        default="",
        help="The algorithm's name, or its number in any spelling: 28{k2=4}, ConvFwd_eng28_k2=4.",
    )
    @click.option("--algo-id", type=int, help="The algorithm's number.")
    @click.option(
        "--knob", "knobs", metavar="N=VALUE", type=_knob, multiple=True, help="A knob of --algo-id."
    )
    @click.option("--tensor-ops", is_flag=True, help="The algorithm's math type is TENSOR_OP_MATH.")
    @functools.wraps(command)
    def wrapper(
        name: str,
        algo_id: int | None,
        knobs: tuple[tuple[int, int], ...],
        tensor_ops: bool,
        **kwargs: Any,
    ) -> None:
        if or_source and kwargs["source"] is not None:
            if name or algo_id is not None or knobs or tensor_ops:
                raise click.UsageError("give either an algorithm or --source, not both")
            return command(algorithm=None, **kwargs)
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
        return command(algorithm=AlgorithmArgument(name, numbered), **kwargs)

    return wrapper


def algorithm_or_source_options(command: Command) -> Command:
    """Like `algorithm_options`, but `algorithm` is None if the user gave --source instead."""
    source = click.option("--source", help="In place of an algorithm: a host, or a file's hash.")
    return source(algorithm_options(command, or_source=True))


def _knob(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"k?(-?[0-9]{1,18})=(-?[0-9]{1,18})", text):
        return int(match[1]), int(match[2])
    raise click.BadParameter(f"{text!r} is not two whole numbers, as in 2=4")
