"""The options that select environments. An option that is left out matches anything."""

import functools
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import click

from convcache import Client
from convcache._cli.options import units
from convcache._cli.output import warn
from convcache._core.checks import InvalidInputError
from convcache._core.environment import RESTRICTED, Environment, environment_from_proto
from convcache._display.units import printable
from convcache._formats.xla.environments import is_on
from convcache._session import Session

_MAX_LISTED = 20


class NoEnvironmentError(InvalidInputError):
    """No environment matches the options."""


@dataclass(frozen=True)
class EnvironmentFilter:
    """The values of --device, --library, --version and --tag."""

    device: str | None
    library: str | None
    version: str | None
    tags: dict[str, str]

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

    def one(self, cache: Client) -> Environment:
        """Returns the matching environment. Raises if there is none, or several."""
        matching = self.all(cache)
        # A job's setting makes these, and must not change what an operator's command selects.
        found = [e for e in matching if RESTRICTED in self.tags or RESTRICTED not in e.tags]
        if not found:
            raise NoEnvironmentError(f"only restricted searches match; choose:{_listing(matching)}")
        if self.version is not None and (exact := self._exact()) in found:
            return exact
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


def environment_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the environment options to a command, and passes them to it as `where`."""

    @click.option("--device", help="This and the next three choose among the environments.")
    @click.option("--library")
    @click.option("--version", help="The library's version; '' for a MIOpen system database.")
    @click.option("--tag", "tags", metavar="KEY=VALUE", type=units.pair, multiple=True)
    @functools.wraps(command)
    def wrapper(
        *args: Any,
        device: str | None,
        library: str | None,
        version: str | None,
        tags: tuple[tuple[str, str], ...],
        **kwargs: Any,
    ) -> None:
        command(*args, where=EnvironmentFilter(device, library, version, dict(tags)), **kwargs)

    return wrapper


def _listing(environments: list[Environment]) -> str:
    lines = [_as_options(environment) for environment in environments[:_MAX_LISTED]]
    if len(environments) > _MAX_LISTED:
        lines.append("... `convcache environments` lists the rest")
    return "".join(f"\n  {line}" for line in lines)


def _as_options(environment: Environment) -> str:
    words = ["--device", environment.device, "--library", environment.library]
    words += ["--version", environment.version]
    for key, value in environment.tags.items():
        words += ["--tag", f"{key}={value}"]
    return printable(shlex.join(words))
