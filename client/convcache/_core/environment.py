"""An environment: the device, library and settings that a convolution runs on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache.v1 import cache_pb2 as pb

DEFAULT_NAMESPACE = "default"
OUR_TUNER = "torch"
"""The library of `convcache.torch`. No job would race without it, so its hits save no time."""
RESTRICTED = "restricted"
"""The tag of results that were found with some algorithms switched off. Its value says how."""
SMS = "sms"
"""The tag for a GPU's number of multiprocessors, in which cards of one name can differ."""


class _Tags(dict[str, str]):
    """An immutable dict. It subclasses dict so that it prints and serializes as one."""

    def _refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise TypeError("an Environment's tags cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return _Tags, (dict(self),)


@dataclass(frozen=True)
class Environment:
    """The device and library that a convolution runs on. Immutable, hashable and picklable.

    Environments match exactly: a result is never served to another device, version or set of tags.

    Args:
        device: The hardware, such as "NVIDIA H100".
        library: The library that runs the convolution, such as "cudnn".
        version: The library's version.
        tags: Anything else that changes timings, such as a thread count.

    Raises:
        ValueError: A field is not a string or is too long, or `device` or `library` is empty.
    """

    device: str
    library: str
    version: str = ""
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        checks.required_text("device", self.device)
        checks.required_text("library", self.library)
        checks.text("version", self.version)
        if not isinstance(self.tags, Mapping):
            raise InvalidInputError("tags must be a mapping of strings to strings")
        checks.at_most("tags", len(self.tags), limits.TAGS)
        for key, value in self.tags.items():
            checks.required_text("tags (a key)", key)
            checks.text(f"tags[{key[:40]!r}]", value)
        object.__setattr__(self, "tags", _Tags(sorted(self.tags.items())))

    def __str__(self) -> str:
        tags = (f"{key}={value}" for key, value in self.tags.items())
        return " / ".join(filter(None, (self.device, self.library, self.version, *tags)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.device, self.library, self.version, dict(self.tags))


def unrestricted(environment: Environment) -> Environment:
    """Returns the ordinary twin of a restricted environment, or else the environment itself."""
    return without_tag(environment, RESTRICTED)


def without_tag(environment: Environment, tag: str) -> Environment:
    if tag not in environment.tags:
        return environment
    return replace(environment, tags={k: v for k, v in environment.tags.items() if k != tag})


def blocked_by(environment: Environment) -> set[Environment]:
    """Returns the environments whose blocks this one obeys: itself, and twins with fewer tags."""
    twins = {environment, unrestricted(environment)}
    return twins | {without_tag(each, SMS) for each in twins}


def environment_from_proto(message: pb.Environment) -> Environment:
    with checks.within("environment"):
        return Environment(message.device, message.library, message.version, dict(message.tags))


def environment_to_proto(environment: Environment) -> pb.Environment:
    return pb.Environment(
        device=environment.device,
        library=environment.library,
        version=environment.version,
        tags=dict(environment.tags),
    )


def environment_order(environment: Environment) -> tuple[str, ...]:
    """Returns the sort key of listings. Stored digests are made from it, so it can never change."""
    tags = (part for tag in environment.tags.items() for part in tag)
    return (environment.device, environment.library, environment.version, *tags)


def version_order(version: str) -> list[str | int]:
    """Returns a sort key under which version 9.10 follows 9.9."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split("([0-9]+)", version))]
