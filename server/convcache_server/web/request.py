"""Reads what every page needs from the request: its environments, its page and its fields."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import flask

from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_to_proto
from convcache_server.service import Services
from convcache_server.store import EnvironmentInfo

T = TypeVar("T")

ROWS = 50
_MAX_PAGES = 10**7


class Pager(NamedTuple):
    page: int
    total: int = 0

    @classmethod
    def requested(cls) -> "Pager":
        text = flask.request.args.get("page") or "1"
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= _MAX_PAGES):
            flask.abort(404)
        return cls(int(text))

    @property
    def offset(self) -> int:
        return (self.page - 1) * ROWS

    @property
    def pages(self) -> int:
        return max(-(-self.total // ROWS), 1)


def services() -> Services:
    return cast(Services, flask.g.running.services)


def visible_environments() -> list[EnvironmentInfo]:
    """Returns the environments that the caller's token covers."""
    envs = services().catalog.environment_infos()
    return [env for env in envs if flask.g.grant.covers(env.key.namespace)]


def request_fields(env: EnvironmentInfo) -> dict[str, Any]:
    namespace, environment = env.key
    return {"namespace": namespace, "environment": environment_to_proto(environment)}


def field(name: str, parse: Callable[[str], T], errors: dict[str, str]) -> T | None:
    """Parses a form field. If it is invalid, adds the message to `errors` and returns None."""
    text = flask.request.args.get(name, "").strip()
    try:
        return parse(text) if text else None
    except InvalidInputError as error:
        errors[name] = str(error)
        return None
