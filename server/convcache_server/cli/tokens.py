"""`convcache-server token`."""

import json
from datetime import datetime, timezone
from typing import IO

import click

from convcache._core import checks
from convcache_server import access
from convcache_server.cli.options import database_option, opened
from convcache_server.store import Grant, Role, Tokens, migrate, require_current


@click.group()
def token() -> None:
    """Manage the tokens that `serve --auth token` accepts."""


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(list(map(str, Role))), required=True)
@click.option(
    "--namespace",
    "namespaces",
    metavar="NAME",
    multiple=True,
    help="Limit it to this one, or to those that start with PREFIX*. May be repeated.",
)
@click.option(
    "--from-file",
    "file",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="Store the token in this file instead, unless it was revoked. It replaces that name's.",
)
@database_option
def create(
    url: str, name: str, role: str, namespaces: tuple[str, ...], file: IO[str] | None
) -> None:
    """Print a new token. It cannot be shown again."""
    with opened(url) as database:
        migrate(database)
        grant, given = (
            Grant(name, Role[role.upper()], namespaces),
            file.read().strip() if file else None,
        )
        issued = access.issue(Tokens(database), grant, given)
        if issued is None:
            # This is no error, since a pod whose Secret still holds the token must start.
            click.echo(f"Did not store {name}: its token was revoked or replaced. Make a new one.")
            return
        click.echo(f"Stored {name}." if file else issued)
        click.echo(f"It is for the servers of {database}.", err=True)


@token.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@database_option
def list_(url: str, as_json: bool) -> None:
    """List the tokens' names, roles and namespaces."""
    with opened(url) as database:
        require_current(database)
        rows = [
            {
                "name": grant.name,
                "role": str(grant.role),
                "namespaces": grant.namespaces,
                "created": datetime.fromtimestamp(made, timezone.utc).isoformat("T", "seconds"),
            }
            for grant, made in Tokens(database).list_all()
        ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        where = " ".join(row["namespaces"]) or "(all namespaces)"
        click.echo(f"{row['created']}  {row['role']:5}  {row['name']}  {where}")


@token.command()
@click.argument("name")
@database_option
def revoke(url: str, name: str) -> None:
    """Delete a token for good. Every server refuses it within seconds."""
    with opened(url) as database:
        require_current(database)
        # The message leaves the name out, in case it is the token itself.
        if not Tokens(database).revoke(checks.text("name", name)):
            raise click.ClickException("no token has that name; `token list` shows the names")
        click.echo(f"Revoked {name} in {database}.")
