"""Options and helpers that the server's commands share."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import click

from convcache._core.checks import InvalidInputError
from convcache_server.errors import DatabaseUnavailableError, StartupError
from convcache_server.store import Database, open_database

F = TypeVar("F", bound=Callable[..., Any])


def setting(flag: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    """Returns an option that a variable can also set, as CONVCACHE_MAX_CALLS does --max-calls."""
    variable = "CONVCACHE" + flag[1:].upper().replace("-", "_")
    attributes.setdefault("envvar", variable)
    return click.option(flag, *names, show_default=True, show_envvar=True, **attributes)


database_option: Callable[[Any], Any] = setting(
    "--database",
    "url",
    metavar="URL",
    default="sqlite:///convcache.db",
    help="sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME.",
)


@contextmanager
def opened(url: str) -> Iterator[Database]:
    """Opens the database, and turns errors that the operator can fix into messages."""
    try:
        with closing(open_database(url)) as database:
            yield database
    except (StartupError, InvalidInputError) as error:
        raise click.ClickException(str(error)) from None
    except DatabaseUnavailableError as error:
        raise click.ClickException(f"cannot use the database: {error.__cause__}") from None
