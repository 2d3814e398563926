"""The `convcache-server` command, with its subcommands for databases and tokens."""

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import IO

import click

from convcache._core import checks
from convcache_server import access
from convcache_server.cli import local, serve
from convcache_server.cli.options import database_option, opened
from convcache_server.errors import StartupError
from convcache_server.store import (
    Grant,
    Role,
    Tokens,
    back_up,
    copy,
    migrate,
    require_current,
    restore,
)


@click.group()
@click.version_option(package_name="convcache")
def cli() -> None:
    """Keeps convolution autotuning results in SQL, and serves them over gRPC."""


cli.add_command(serve.serve)
cli.add_command(local.local)


@cli.command("migrate")
@database_option
@click.option("--to", metavar="SCHEMA", help="An earlier schema to go back to: 0004 for 0.2.0.")
def migrate_command(url: str, to: str | None) -> None:
    """Bring the database up to this release's schema. `serve` does so too."""
    with opened(url) as database:
        click.echo(f"{database} has schema {migrate(database, to)}")


@cli.command()
@click.argument("path", metavar="FILE", type=Path)
@database_option
def backup(url: str, path: Path) -> None:
    """Copy a SQLite database, which may be in use, into the new FILE."""
    # The file might be a live database, perhaps the one being backed up.
    if path.exists():
        raise click.ClickException(f"{path} exists; give a new name")
    with opened(url) as database:
        back_up(database, path)
        click.echo(f"Backed {database} up to {path}.")


@cli.command("restore")
@click.argument("path", metavar="FILE", type=click.Path(True, dir_okay=False, path_type=Path))
@click.option("--yes", is_flag=True, help="Do not ask.")
@database_option
def restore_command(url: str, path: Path, yes: bool) -> None:
    """Replace a SQLite database, which may be in use, with the backup in FILE."""
    with opened(url) as database:
        if not yes:
            click.confirm(f"Replace everything in {database} with {path}?", abort=True, err=True)
        restore(database, path)
        click.echo(f"Restored {path} to {database}.")


@cli.command("copy")
@click.argument("target_url", metavar="TARGET_URL")
@click.option("--if-empty", is_flag=True, help="Succeed without copying if the target has data.")
@database_option
def copy_command(url: str, target_url: str, if_empty: bool) -> None:
    """Copy the whole database into an empty one, as from SQLite to PostgreSQL."""
    with opened(url) as source, opened(target_url) as target:
        if (count := copy(source, target)) is not None:
            click.echo(f"Copied {source} to {target}. Entries: {count:,}")
        elif if_empty:
            click.echo(f"{target} has entries or tokens, so nothing was copied.")
        else:
            raise StartupError(f"{target} has entries or tokens, and a copy merges nothing")


@cli.group()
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
        grant = Grant(name, Role[role.upper()], namespaces)
        issued = access.issue(Tokens(database), grant, file.read().strip() if file else None)
        if issued is None:
            # This is no error, since a pod whose Secret still holds the token must start.
            click.echo(f"Did not store {name}: its token was revoked or replaced. Make a new one.")
            return
        click.echo(f"Stored {name}." if file else issued)
        click.echo(f"The token is stored in {database}.", err=True)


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
